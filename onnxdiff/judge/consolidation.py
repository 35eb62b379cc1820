"""Merge the findings that one fault causes in several regions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.judge.blame import align_calls, layout_origin
from onnxdiff.judge.definitions import call_names
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.tables import as_one_rotary_finding, once_for_each_table

_MOST_HOPS = 4  # regions that a misplaced call may have slipped past
_MOST_ON_A_LINE = 2


def consolidate(models: ModelPair, found: Mapping[int, Finding]) -> list[Finding]:
    found = as_one_rotary_finding(models, once_for_each_table(models, found))
    kept = dict(found)
    for index, finding in found.items():
        region = models.regions[index]
        origin = layout_origin(models, region) if finding.cause == "definition" else None
        if origin and origin.index in found:
            # The layout of two values that differ is a guess, so its consequences say nothing new.
            del kept[index]
        elif index in kept and (later := _moved_to(models, region, kept)):
            kept[index] = _moved(models, region, finding, later)
            del kept[later.index]
    return distinct(_with_others_of_the_line(list(_once_for_shared_weights(models, _once_for_each_call(models, kept)))))


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """A line that runs many times, in a loop or on q, k and v, is reported once."""
    first: dict[object, Finding] = {}
    for finding in findings:
        placed = finding.a or finding.b
        first.setdefault((finding.cause, finding.phase, finding.a, finding.b, placed or finding.message), finding)
    return list(first.values())


def _with_others_of_the_line(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Two calls of one operation on one line share their place, and only the first is reported. Both need mending."""
    lines: dict[object, dict[str | None, Finding]] = {}
    for each in findings:
        if each.cause == "definition" and each.fix and (each.a or each.b):
            lines.setdefault((each.a, each.b), {}).setdefault(each.kind, each)
    for each in findings:
        first, *others = list(lines.get((each.a, each.b), {}).values()) or [each]
        fixes = dict.fromkeys(other.fix for other in others if each is first and other.fix != each.fix)
        more = "".join(f" For another call on this line: {fix}" for fix in list(fixes)[:_MOST_ON_A_LINE])
        yield (
            replace(each, fix=f"{each.fix}{more}", verified=all(x.verified for x in (each, *others))) if more else each
        )


def _once_for_each_call(models: ModelPair, found: Mapping[int, Finding]) -> dict[int, Finding]:
    """A recurrent layer's results and its last state end two regions, as do two readers of an extra call."""
    kept: dict[int, Finding] = {}
    blamed: set[tuple[SideName, int]] = set()
    for index, finding in found.items():
        region, aligned = models.regions[index], align_calls(models, models.regions[index])
        sides = SIDES if finding.cause == "definition" else ()
        extra = {(side, call.index) for side in sides for call in aligned.unmatched(side) if not aligned.differing}
        own = {
            (side, call.index): len(call.outputs) > 1
            for side in sides
            for call in models.computing(region, side)
            if call.place == getattr(finding, side)
        }
        if blamed.isdisjoint(key for key, several in own.items() if several or key in extra):
            kept[index] = finding
        blamed |= own.keys() | extra
    return kept


def _once_for_shared_weights(models: ModelPair, found: Mapping[int, Finding]) -> Iterable[Finding]:
    reported: set[frozenset[tuple[str, str]]] = set()
    for index, finding in found.items():
        pairs = models.unequal_weights(models.regions[index])
        names = frozenset((pair.a.piece.parameter, pair.b.piece.parameter) for pair in pairs)
        if finding.cause != "weights" or names not in reported:
            yield finding
        reported.add(names)


def _only_side(models: ModelPair, region: Region) -> SideName | None:
    aligned = align_calls(models, region)
    sides = [side for side in SIDES if aligned.unmatched(side)]
    return sides[0] if len(sides) == 1 and not aligned.only_moves else None


def _moved_to(models: ModelPair, region: Region, found: Mapping[int, Finding]) -> Region | None:
    """A call that only one side has, and soon after its like on the other side only, are one call in two places."""
    side = _only_side(models, region)
    if side is None or found[region.index].cause != "definition":
        return None
    own = _labels(models, region, side)
    reached = [region.index]
    for _ in range(_MOST_HOPS):
        reached = sorted({reader for index in reached for reader in models.readers[index]})
        for later in (models.regions[index] for index in reached if index in found):
            if _only_side(models, later) == opposite(side) and _labels(models, later, opposite(side)) == own:
                return later
    return None


def _labels(models: ModelPair, region: Region, side: SideName) -> list[str]:
    return sorted(label(call.place.op).replace("div", "mul") for call in align_calls(models, region).unmatched(side))


def _moved(models: ModelPair, region: Region, first: Finding, later: Region) -> Finding:
    side: SideName = "a" if _only_side(models, region) == "a" else "b"
    early, late = align_calls(models, region).unmatched(side), align_calls(models, later).unmatched(opposite(side))
    places = {side: early[-1].place, opposite(side): late[-1].place}
    message = (
        f"{models.name(side)} calls {call_names(early)} earlier than {models.name(opposite(side))} calls "
        f"{call_names(late)}, and in this other order, or with these arguments, the result differs."
    )
    fix = "Make the call at the same point, with the same arguments, on both sides."
    return replace(
        first, message=sentence(message), a=places["a"], b=places["b"], fix=fix, verified=False, kind=message
    )
