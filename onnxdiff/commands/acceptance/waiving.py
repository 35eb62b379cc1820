"""Turn findings into notes, and let the verdict follow."""

from collections.abc import Mapping
from dataclasses import replace

from onnxdiff.core.report import Finding, Report

DOUBT = "in doubt"
"""The `kind` of a note that makes a run with no finding inconclusive."""

_LAST_BITS = 2.0**-20


def waived(report: Report, reasons: Mapping[int, str]) -> Report:
    """`reasons` has the words to add to each finding that becomes a note, by the finding's position."""
    if not reasons:
        return report
    findings = tuple(finding for index, finding in enumerate(report.findings) if index not in reasons)
    notes = [_as_note(report.findings[index], reasons[index]) for index in sorted(reasons)]
    verdict = "mismatch" if findings else "inconclusive" if _in_doubt(report) else "match"
    return replace(report, verdict=verdict, findings=findings, notes=(*notes, *report.notes))  # type: ignore[arg-type]


def _as_note(finding: Finding, reason: str) -> Finding:
    return replace(finding, message=f"{finding.message}\n{reason}", kind=finding.kind and f"{finding.kind} {reason}")


def _in_doubt(report: Report) -> bool:
    """After a waived difference two runs are apart, so a part that was not judged could hide another one."""
    return any(note.kind == DOUBT for note in report.notes) or (
        len(report.sides) > 1
        and any(
            region.result == "not judged" and not (region.drift is not None and region.drift <= _LAST_BITS)
            for region in report.regions
        )
    )
