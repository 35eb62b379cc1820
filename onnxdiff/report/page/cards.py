"""The findings as the template shows them: grouped, with their source lines and arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.encoding import source_key
from onnxdiff.core.grouping import numbered
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.report.wording import main_place, place_name


@dataclass(frozen=True)
class Argument:
    texts: Mapping[str, str]
    """By side, for the sides that have it."""
    differs: bool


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


def cards(report: ReportData, findings: Sequence[Finding]) -> list[Card]:
    return [_card(report, number, first, repeats) for number, (first, *repeats) in numbered(findings)]


def _card(report: ReportData, number: int, finding: Finding, repeats: Sequence[Finding]) -> Card:
    places = {side: place for side, place in [("a", finding.a), ("b", finding.b)] if place}
    sources = (report.details or {}).get("sources", {})
    lines = {side: sources.get(source_key(side, place), ()) for side, place in places.items()}
    title = place_name(main_place(finding))
    return Card(number, finding, title, places, lines, _arguments(report, finding, places), repeats)


def _arguments(report: ReportData, finding: Finding, places: Mapping[str, Place]) -> list[Argument]:
    details = report.details or {}
    if finding.region is None or "regions" not in details:
        return []
    region, extra = report.regions[finding.region], details["regions"][finding.region]
    # Calls of one operation on one line share their place.
    candidates = {side: [n for n, own in enumerate(getattr(region, side)) if own == places.get(side)] for side in "ab"}
    pairs = [pair for pair in extra["twins"] if all(pair[side] in candidates[side] for side in "ab")]
    lone: dict[str, Any] = {"differing": [], **{side: found[-1] for side, found in candidates.items() if found}}
    chosen = max(pairs, key=lambda pair: len(pair["differing"]), default=lone)
    stated = {s: details["arguments"][extra[s]["calls"][chosen[s]]["arguments"]] for s in "ab" if s in chosen}
    rows = [
        Argument({side: own[meaning] for side, own in stated.items() if meaning in own}, meaning in chosen["differing"])
        for meaning in dict.fromkeys(meaning for own in stated.values() for meaning in own)
    ]
    return sorted(rows, key=lambda row: (not row.differs, -len(row.texts)))
