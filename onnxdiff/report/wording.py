"""Phrases that the views for CI share."""

from onnxdiff.capture.records import Place
from onnxdiff.files import shown_path
from onnxdiff.report.model import Finding, Report


def headline(report: Report) -> str:
    coverage, count = report.coverage, len(report.findings)
    left_out = [f"{n} {what}" for n, what in [(coverage.not_judged, "not judged"), (coverage.ignored, "ignored")] if n]
    found = f"{count or 'no'} finding{'s' * (count > 1)}"
    return f"{found} in {coverage.regions} region{'s' * (coverage.regions != 1)}, {', '.join(left_out) or 'all judged'}"


def cause_in_phase(finding: Finding) -> str:
    return finding.cause if finding.phase == "forward" else f"{finding.cause} ({finding.phase})"


def place_name(place: Place | None) -> str:
    if place is None:
        return "the model"
    operation = place.op.rpartition(".")[2]
    return f"{place.module} ({operation})" if place.module else operation


def main_place(finding: Finding) -> Place | None:
    return (finding.b if finding.side == "b" else finding.a) or finding.a or finding.b


def locations(finding: Finding) -> list[str]:
    places = {"a": finding.a, "b": finding.b}
    return [f"{side}: {shown_path(at.file)}:{at.line}" for side, at in places.items() if at and at.file]


def paragraphs(finding: Finding) -> list[str]:
    fix = finding.fix and f"Fix{' (verified)' * finding.verified}: {finding.fix}"
    return [line for text in (finding.message, finding.evidence, fix) if text for line in text.split("\n")]
