"""Group the findings that are one fault made in many places."""

from collections.abc import Iterable, Sequence

from onnxdiff.core.report import Finding


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups in the order of their first member. Findings with no `kind` are alike only if they say the same."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        alike = finding.kind or (finding.message, finding.fix)
        groups.setdefault((finding.cause, finding.phase, finding.side, alike), []).append(finding)
    return list(groups.values())


def numbered(findings: Sequence[Finding]) -> list[tuple[int, list[Finding]]]:
    """Each group with the position of its first member, from 1. A reproducer's folder has that number too."""
    positions = {id(finding): position for position, finding in reversed(list(enumerate(findings, 1)))}
    return [(positions[id(group[0])], group) for group in grouped(findings)]
