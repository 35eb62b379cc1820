"""Group findings for the views. This comes after the verdict and all waivers, and changes neither."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnxdiff.core.report import Fault, Finding

_MOST_ON_A_LINE = 2


def once_for_each_place(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """A line that runs many times, in a loop or on q, k and v, is reported once."""
    places: dict[object, list[Finding]] = {}
    for each in findings:
        places.setdefault(place_key(each), []).append(each)
    return tuple(map(_as_one, places.values()))


def place_key(finding: Finding) -> object:
    """Equal for the findings that are reported as one."""
    return finding.cause, finding.phase, finding.a, finding.b, finding.a or finding.b or finding.message


def _as_one(findings: Sequence[Finding]) -> Finding:
    """The first, with what the others at its place add to it."""
    first, kinds = findings[0], dict[object, Finding]()
    for each in findings:
        kinds.setdefault(each.kind, each)
    others = {x.fix: x for x in kinds.values() if x.fix and x.fix != first.fix and x.cause == "definition"}
    message, fix, kind = first.message, first.fix, first.kind
    for other in list(others.values())[:_MOST_ON_A_LINE]:
        if other.region == first.region:
            message, fix, kind = f"{message} {other.message}", f"{fix or ''} {other.fix}", f"{kind} and {other.kind}"
        else:
            fix = f"{fix or ''} For another call on this line: {other.fix}"
    verified = first.verified and all(other.verified for other in others.values())
    return replace(
        first, message=message, fix=fix and fix.strip(), kind=kind, verified=verified, faults=_faults(findings)
    )


def _faults(findings: Iterable[Finding]) -> tuple[Fault, ...]:
    """Each fault once, at its largest."""
    largest: dict[str, Fault] = {}
    for fault in (fault for finding in findings for fault in finding.faults):
        largest[fault.name] = max(largest.get(fault.name, fault), fault, key=lambda each: each.size or 0.0)
    return tuple(largest.values())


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
