"""For `--watch`: which findings an edit has fixed, and which are new."""

from collections.abc import Callable, Hashable, Iterator

from onnxdiff.core.grouping import grouped
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.core.text import counted
from onnxdiff.report.wording import location, main_place, place_name


def changes(before: ReportData, now: ReportData) -> Iterator[str]:
    gone, new = list(before.findings), list(now.findings)
    for identity in (_at_its_line, _in_its_layer):
        gone, new = _without_pairs(gone, new, identity)
    fixed = [each for each in gone if _is_fixed(each, now)]
    unseen = [each for each in gone if each not in fixed]
    for label, findings in (("Fixed", fixed), ("No longer shown", unseen), ("New", new)):
        yield from (f"{label}: {_named(group)}" for group in grouped(findings))
    if not (gone or new):
        yield "No finding is fixed, and none is new."


def _at_its_line(finding: Finding) -> Hashable:
    """An edit moves A's lines, and seldom B's."""
    return _in_its_layer(finding), finding.b


def _in_its_layer(finding: Finding) -> Hashable:
    place = finding.b or finding.a
    return finding.cause, finding.phase, place and (place.module, place.op)


def _without_pairs(
    old: list[Finding], new: list[Finding], identity: Callable[[Finding], Hashable]
) -> tuple[list[Finding], list[Finding]]:
    unpaired, left = [], list(new)
    for finding in old:
        if partner := next((each for each in left if identity(each) == identity(finding)), None):
            left.remove(partner)
        else:
            unpaired.append(finding)
    return unpaired, left


def _is_fixed(finding: Finding, now: ReportData) -> bool:
    """Another fault can hide one: a crash ends the run before it, and a mismatch spares the trials."""
    if now.verdict == "match":
        return True
    if finding.trial or finding.phase != "forward":
        return False
    if (place := finding.b or finding.a) is None:
        return False
    regions = [(region.b if finding.b else region.a, region.result) for region in now.regions]
    at_the_call = {result for calls, result in regions if place in calls}
    in_the_layer = {result for calls, result in regions if place.module in (call.module for call in calls)}
    return (at_the_call or in_the_layer) == {"rounding"}


def _named(group: list[Finding]) -> str:
    place = main_place(group[0])
    where = f" in {place_name(place)} {location(place)}".rstrip() if place else ""
    more = f", and in {counted(len(group) - 1, 'more place')}" if len(group) > 1 else ""
    return f"{group[0].cause}{where}{more}"
