"""An accepted difference, and which findings it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.core.result import Result
from onnxdiff.report.wording import main_place


@dataclass(frozen=True)
class Entry:
    """It names no line, so that moving code does not invalidate it."""

    cause: str
    module: str
    reason: str
    phase: str = "forward"
    op: str | None = None
    """None stands for any operation of the module."""
    size: float | None = None
    """The error when it was accepted, as a multiple of what rounding explains."""
    count: int = 1
    """How many findings it covers, where one module makes the same call on several lines."""

    def covers(self, finding: Finding) -> bool:
        place = place_of(finding)
        same_kind = (self.cause, self.phase, self.module) == (finding.cause, finding.phase, place.module)
        return same_kind and self.op in (None, place.op)


def place_of(finding: Finding) -> Place:
    return main_place(finding) or Place("", "", None, None)


def size_of(report: ReportData | Result, finding: Finding) -> float | None:
    """A region's excess is that of its forward pass. Within its bound it is noise, and no finding's size."""
    excess = None if finding.region is None or finding.phase != "forward" else report.regions[finding.region].excess
    return float(excess) if excess is not None and excess > 1 else None


def claims(entries: Sequence[Entry], report: ReportData | Result) -> list[list[int]]:
    """For each entry, the positions of its findings. Entries that name the operation go first."""
    claimed: list[list[int]] = [[] for _ in entries]
    for position, finding in enumerate(report.findings):
        if covering := [index for index, entry in enumerate(entries) if entry.covers(finding)]:
            claimed[min(covering, key=lambda index: entries[index].op is None)].append(position)
    return claimed
