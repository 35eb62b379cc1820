"""The lines of the user's source that a finding is about, as the views show them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.encoding import source_key
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, ReportData

_BUILDS = re.compile(r"\s*self\.\w+\s*(:[^=]+)?=(?!=)")


@dataclass(frozen=True)
class Quote:
    place: Place
    lines: Sequence[tuple[int, str]]
    """The call's statement, and those that build its layer."""

    @property
    def builders(self) -> dict[int, str]:
        """Each statement that builds the layer, on one line, by the number of its first."""
        statements: dict[int, str] = {}
        for number, text in self.lines:
            last = next(reversed(statements), 0)
            if number != self.place.line and _BUILDS.match(text):
                statements[number] = text.strip()
            elif last and statements[last].count("(") > statements[last].count(")"):
                statements[last] += f" {text.partition('  #')[0].strip()}"
        return {number: text.replace("( ", "(").replace(", )", ")") for number, text in statements.items()}

    @property
    def branches(self) -> str | None:
        if len(self.builders) < 2:
            return None
        return f"The layer is built at line {' or '.join(map(str, self.builders))}, whichever branch ran."


def quotes_of(report: ReportData, finding: Finding) -> dict[str, Quote]:
    """By side, where the report holds the source."""
    sources = (report.details or {}).get("sources", {})
    places = {side: place for side in SIDES if (place := finding.at(side))}
    return {
        side: Quote(place, lines) for side, place in places.items() if (lines := sources.get(source_key(side, place)))
    }
