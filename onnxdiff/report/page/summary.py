"""The sentences under the verdict: what differs, what is unknown and why, and what agrees."""

from collections.abc import Iterator

from onnxdiff.core.grouping import grouped
from onnxdiff.core.report import Observation, ReportData
from onnxdiff.core.text import listed
from onnxdiff.report.wording import doubts


def summary(report: ReportData) -> Iterator[tuple[str, str]]:
    """Each sentence with the state that marks it."""
    count, kinds = len(report.findings), len(grouped(report.findings))
    if kinds < count:
        yield "fault", f"The {count} findings are of {'one kind' if kinds == 1 else f'{kinds} kinds'}."
    yield from _with_status(report, "differs", "fault", "Differences in")
    yield from (("doubt", line) for line in doubts(report))
    yield from _with_status(report, "agrees", "agrees", "No difference beyond rounding in")
    yield from _with_status(report, "waived", "ignored", "Waived:")


def _with_status(report: ReportData, status: str, state: str, start: str) -> Iterator[tuple[str, str]]:
    """A sentence for each kind, so that many outputs cannot crowd out the gradients."""
    kinds: dict[str, list[str]] = {}
    for entry in report.observations:
        if entry.status == status:
            kinds.setdefault(entry.kind, []).append(_name(report, entry))
    return ((state, f"{start} {listed(names, 4)}.") for names in kinds.values())


def _name(report: ReportData, entry: Observation) -> str:
    index = (report.details or {}).get("outputs", {}).get(entry.name)
    drift = report.regions[index].drift if index is not None and entry.status == "differs" else None
    return f"{entry.name} ({drift:.2g} apart, relative to its size)" if drift else entry.name
