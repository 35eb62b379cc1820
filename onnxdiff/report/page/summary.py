"""The sentences under the verdict: what differs, what is unknown and why, and what agrees."""

from collections.abc import Iterator

from onnxdiff.core.report import Observation, ReportData
from onnxdiff.core.text import listed
from onnxdiff.report.wording import doubts


def summary(report: ReportData) -> Iterator[tuple[str, str]]:
    """Each sentence with the state that marks it."""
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
    """With the figure that the table of outputs gives."""
    gap = next((each for each in report.output_gaps if each.name == entry.name), None)
    return (
        f"{entry.name} (largest gap {gap.largest:.2e})"
        if entry.status == "differs" and gap and gap.largest
        else entry.name
    )
