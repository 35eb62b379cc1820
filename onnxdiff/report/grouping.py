"""One fault made in many places is shown once."""

from collections.abc import Iterable

from onnxdiff.report.model import Finding


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups in the order of their first member. Findings with no `kind` are alike only if they say the same."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        alike = finding.kind or (finding.message, finding.fix)
        groups.setdefault((finding.cause, finding.phase, finding.side, alike), []).append(finding)
    return list(groups.values())
