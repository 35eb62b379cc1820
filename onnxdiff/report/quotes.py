"""The lines of the user's source that a finding is about, as the views show them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.encoding import source_key
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, ReportData

SEVERAL_BRANCHES = "Several statements build this layer, and the source does not tell which of them ran."
_BUILDS = re.compile(r"\s*self\.\w+\s*(:[^=]+)?=(?!=)")


@dataclass(frozen=True)
class Quote:
    place: Place
    lines: Sequence[tuple[int, str]]
    """The call's statement, and those that build its layer."""

    @property
    def builders(self) -> list[int]:
        """The first line of each statement that builds the layer."""
        return [number for number, text in self.lines if number != self.place.line and _BUILDS.match(text)]


def quotes_of(report: ReportData, finding: Finding) -> dict[str, Quote]:
    """By side, where the report holds the source."""
    sources = (report.details or {}).get("sources", {})
    places = {side: place for side in SIDES if (place := finding.at(side))}
    return {
        side: Quote(place, lines) for side, place in places.items() if (lines := sources.get(source_key(side, place)))
    }
