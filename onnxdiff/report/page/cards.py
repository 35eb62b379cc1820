"""The findings as the template shows them: grouped, with their source lines and arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.grouping import numbered
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, ReportData
from onnxdiff.report.quotes import Quote, quotes_of
from onnxdiff.report.wording import main_place, place_name

_CLEARLY_WORSE = 1.5  # times the first place's error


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
    quotes: Mapping[str, Quote]
    arguments: Sequence[Argument]
    """Those that differ come first."""
    repeats: Sequence[Finding]
    is_worst: bool
    """Every place was measured, and `finding` has clearly the largest error. Else it is the first."""

    def sets_argument(self, side: str, text: str) -> bool:
        """Whether a line of source sets an argument that differs. Paddle's `bias_attr` counts for `bias`."""
        if self.quotes[side].branches:
            return False  # The line may not have run.
        names = [row.names[side] for row in self.arguments if row.differs and side in row.names]
        return any(re.search(rf"\b{re.escape(name)}(_attr)?\s*=(?!=)", text) for name in names)

    @property
    def line_to_edit(self) -> int | None:
        """Where the port has, or lacks, the argument that the fix changes."""
        quote, finding = self.quotes.get("a"), self.finding
        about_arguments = finding.verified or any(row.differs for row in self.arguments)
        if quote is None or quote.branches or finding.cause != "definition" or not (finding.fix and about_arguments):
            return None
        setting = (number for number, text in quote.lines if self.sets_argument("a", text))
        return next(setting, next(iter(quote.builders), quote.place.line))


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
    is_worst = len(sizes) == len(group) > 1 and max(sizes) > _CLEARLY_WORSE * sizes[0]
    repeats = list(group)
    finding = repeats.pop(sizes.index(max(sizes)) if is_worst else 0)
    places = {side: place for side, place in [("a", finding.a), ("b", finding.b)] if place}
    title = place_name(main_place(finding))
    return Card(
        number, finding, title, places, quotes_of(report, finding), _arguments(report, finding), repeats, is_worst
    )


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
