"""Phrases that the views share."""

from collections.abc import Iterator

from onnxdiff.core.files import short_path
from onnxdiff.core.grouping import grouped
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.core.text import counted, listed


def headline(report: ReportData) -> str:
    coverage, count, places = report.coverage, len(grouped(report.findings)), len(report.findings)
    left_out = [f"{n} {what}" for n, what in [(coverage.not_judged, "not judged"), (coverage.ignored, "ignored")] if n]
    found = counted(count, "finding") if count else "no finding"
    if places > count:
        found += f" at {places} places"
    reach = ", on this input only" if report.trials == () and not count else ""
    if coverage.raised:
        reach = ", up to where side a raises"
    return f"{found} in {counted(coverage.regions, 'region')}, {', '.join(left_out) or 'all judged'}{reach}"


def tried(report: ReportData) -> str | None:
    return f"Also tried: {'; '.join(report.trials)}." if report.trials else None


def cause_in_phase(finding: Finding) -> str:
    return finding.cause if finding.phase == "forward" else f"{finding.cause} ({finding.phase})"


def place_name(place: Place | None) -> str:
    if place is None:
        return "the model"
    operation = place.op.rpartition(".")[2]
    return f"{place.module} ({operation})" if place.module else operation


def main_place(finding: Finding) -> Place | None:
    return (finding.b if finding.side == "b" else finding.a) or finding.a or finding.b


def location(place: Place) -> str:
    """A library's file goes by its package, wherever that is installed. An exported file has no lines."""
    file = short_path(place.file) if place.file else ""
    return f"{file}:{place.line}" if file and place.line else file


def locations(finding: Finding) -> list[str]:
    places = {"a": finding.a, "b": finding.b}
    return [f"{side}: {location(at)}" for side, at in places.items() if at and at.file]


def paragraphs(finding: Finding) -> list[str]:
    fix = finding.fix and f"Fix{' (verified)' * finding.verified}: {finding.fix}"
    return [
        line
        for text in (finding.message, finding.evidence, fix, rule_remark(finding))
        if text
        for line in text.split("\n")
    ]


def rule_remark(finding: Finding) -> str | None:
    return finding.rule and f"Known difference: {finding.rule}"


def port_remark(report: ReportData) -> str | None:
    """Said once, where a fix could be made on either side. An exported file is no port."""
    files = any(side.environment.get("framework") == "onnxruntime" for side in report.sides.values())
    if len(report.sides) < 2 or files or not any(each.fix and not each.side for each in report.findings):
        return None
    return "Fixes take a as the port, and b as the reference. For the other direction, swap the two."


def lone_parameters(report: ReportData) -> Iterator[tuple[str, list[str]]]:
    """With a title for each list. One that did not run may well have a partner."""
    for side, names in report.coverage.unpaired_parameters.items():
        idle = report.coverage.idle_parameters.get(side, ())
        if ran := [name for name in names if name not in idle]:
            yield f"Parameters of {side} with no partner", ran
        if skipped := [name for name in names if name in idle]:
            yield f"Parameters of {side} that did not run, and were not synced", skipped


def unknown_by_reason(report: ReportData) -> dict[str, list[str]]:
    unknown: dict[str, list[str]] = {}
    for entry in report.observations:
        if entry.status == "unknown":
            unknown.setdefault(entry.doubt or "no phase has judged it", []).append(entry.name)
    return unknown


def doubts(report: ReportData) -> list[str]:
    """A line for each reason why something is unknown."""
    return [f"Unknown: {listed(names)}: {doubt}" for doubt, names in unknown_by_reason(report).items()]
