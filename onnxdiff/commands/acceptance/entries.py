"""An accepted difference, and which findings it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.place import Place
from onnxdiff.core.report import Fault, Finding, RegionResult
from onnxdiff.report.wording import main_place


@dataclass(frozen=True, eq=False)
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
    """How many lines it covers, where one module makes the same call on several."""
    fault: str | None = None
    """Which fault at that place. Files from before 0.2.0 have none, and their entries stand for any."""

    def covers(self, finding: Finding, fault: Fault) -> bool:
        place = place_of(finding)
        same_kind = (self.cause, self.phase, self.module) == (finding.cause, finding.phase, place.module)
        return same_kind and self.op in (None, place.op) and self.fault in (None, fault.name)


def place_of(finding: Finding) -> Place:
    return main_place(finding) or Place("", "", None, None)


def entry_for(entries: Sequence[Entry], finding: Finding, fault: Fault) -> Entry | None:
    """Of those that cover it, the one that says most."""
    covering = [entry for entry in entries if entry.covers(finding, fault)]
    return min(covering, key=lambda entry: (entry.fault is None, entry.op is None), default=None)


def size_for(entry: Entry, finding: Finding, fault: Fault, regions: Sequence[RegionResult]) -> float | None:
    """An entry with no fault holds its region's error in the forward pass. Within its bound that is noise."""
    if entry.fault is not None:
        return fault.size
    excess = None if finding.region is None or finding.phase != "forward" else regions[finding.region].excess
    return float(excess) if excess is not None and excess > 1 else None
