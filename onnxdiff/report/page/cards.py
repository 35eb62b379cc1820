"""The findings as the template shows them: grouped, with their source lines and arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.encoding import source_key
from onnxdiff.core.grouping import numbered
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, ReportData
from onnxdiff.report.wording import main_place, place_name


@dataclass(frozen=True)
class Argument:
    texts: Mapping[str, str]
    """By side, for the sides that have it."""
    differs: bool
    names: Mapping[str, str]


@dataclass(frozen=True)
class Card:
    number: int
    finding: Finding
    title: str
    places: Mapping[str, Place]
    lines: Mapping[str, Sequence[tuple[int, str]]]
    arguments: Sequence[Argument]
    """Those that differ come first."""
    repeats: Sequence[Finding]
    is_worst: bool
    """Every place was measured, and `finding` has the largest error."""

    def sets_argument(self, side: str, text: str) -> bool:
        """Whether a line of source sets an argument that differs. Paddle's `bias_attr` counts for `bias`."""
        names = [row.names[side] for row in self.arguments if row.differs and side in row.names]
        return any(re.search(rf"\b{re.escape(name)}(_attr)?\s*=(?!=)", text) for name in names)


def cards(report: ReportData, findings: Sequence[Finding]) -> list[Card]:
    return [_card(report, number, group) for number, group in numbered(findings)]


def blamed_calls(report: ReportData, finding: Finding) -> dict[str, Any]:
    """By side, the position of the finding's call in its region. Two that are one operation say how they differ."""
    if finding.region is None:
        return {}
    region, details = report.regions[finding.region], (report.details or {}).get("regions")
    # Calls of one operation on one line share their place.
    candidates = {s: [n for n, own in enumerate(getattr(region, s)) if own == getattr(finding, s)] for s in SIDES}
    twins = details[finding.region]["twins"] if details else []
    pairs = [pair for pair in twins if all(pair[side] in candidates[side] for side in SIDES)]
    lone: dict[str, Any] = {side: found[-1] for side, found in candidates.items() if found}
    return max(pairs, key=lambda pair: len(pair["differing"]), default=lone)


def _excess(report: ReportData, finding: Finding) -> float | None:
    """The finding's error in its own phase, as a multiple of the bound."""
    if finding.region is None:
        return None
    details = report.details or {}
    if finding.phase == "backward" and details.get("gradients"):
        size = details["gradients"][finding.region][0]
    elif finding.phase == "state" and details.get("buffers"):
        size = details["buffers"][finding.region]
    else:
        size = report.regions[finding.region].excess if finding.phase == "forward" else None
    # An error within its bound is not the one that the finding is about.
    return None if size is None or float(size) <= 1 else float(size)


def _card(report: ReportData, number: int, group: Sequence[Finding]) -> Card:
    sizes = [size for finding in group if (size := _excess(report, finding))]
    is_worst = len(sizes) == len(group) > 1
    repeats = list(group)
    finding = repeats.pop(sizes.index(max(sizes)) if is_worst else 0)
    places = {side: place for side, place in [("a", finding.a), ("b", finding.b)] if place}
    sources = (report.details or {}).get("sources", {})
    lines = {side: sources.get(source_key(side, place), ()) for side, place in places.items()}
    title = place_name(main_place(finding))
    return Card(number, finding, title, places, lines, _arguments(report, finding), repeats, is_worst)


def _arguments(report: ReportData, finding: Finding) -> list[Argument]:
    details = report.details or {}
    if finding.region is None or "regions" not in details:
        return []
    extra, chosen = details["regions"][finding.region], blamed_calls(report, finding)
    stated = {s: details["arguments"][extra[s]["calls"][chosen[s]]["arguments"]] for s in "ab" if s in chosen}
    rows = [
        Argument({s: f"{'has a' if s == side else 'no'} {role}" for s in "ab"}, True, dict.fromkeys("ab", role))
        for role, side in chosen.get("only", {}).items()
    ]
    for meaning in dict.fromkeys(meaning for own in stated.values() for meaning in own):
        texts = {side: own[meaning] for side, own in stated.items() if meaning in own}
        names = {side: text.partition("=")[0] for side, text in texts.items()}
        rows.append(Argument(texts, meaning in chosen.get("differing", ()), names))
    return sorted(rows, key=lambda row: (not row.differs, -len(row.texts)))
