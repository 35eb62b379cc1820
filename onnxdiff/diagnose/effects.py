"""One fault can upset several regions. Give the later ones the explanation of the first.

Each keeps its claim, and so is still waived or accepted on its own.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnxdiff.core.claims import Claim
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.places import layout_origin
from onnxdiff.diagnose.rotary import PAIRS, rotary_cuts
from onnxdiff.diagnose.tables import stored_table
from onnxdiff.match.blocks import table_operands
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.model_pair import ModelPair

_MOST_HOPS = 4  # regions that a misplaced call may have slipped past


class _Regions:
    """The explanations by region, as they are merged."""

    def __init__(self, own: Mapping[int, Explanation]) -> None:
        self.own = dict(sorted(own.items()))
        self._origins: dict[int, int] = {}

    def merge(self, effect: int, origin: int) -> None:
        """A rule is what `--allow` waives, so no region gets one that was not shown to account for it."""
        origin = self.origin_of(origin)
        if effect != origin and effect in self.own and self.own[origin].rule in (None, self.own[effect].rule):
            del self.own[effect]
            self._origins[effect] = origin

    def origin_of(self, index: int) -> int:
        return self.origin_of(self._origins[index]) if index in self._origins else index


def with_effects(
    models: ModelPair, explained: Mapping[Claim, Explanation]
) -> tuple[dict[Claim, Explanation], dict[Claim, Claim]]:
    """The explanations that stay, and for each other claim the claim of which it is an effect."""
    first: dict[int, Claim] = {}
    for claim in explained:
        if claim.differs and claim.phase == "forward" and claim.region is not None:
            first.setdefault(claim.region, claim)
    found = _Regions({index: explained[claim] for index, claim in first.items()})
    for merge in (_of_a_table, _of_a_rotary_layout, _of_a_layout, _of_a_moved_call, _of_one_call, _of_shared_weights):
        merge(models, found)
    origins = {claim: first[found.origin_of(index)] for index, claim in first.items() if index not in found.own}
    # A call that changes no value, as a detach, lies in the region of each of its readers.
    by_call: dict[object, Claim] = {}
    for claim, each in explained.items():
        if each.blamed and (origin := by_call.setdefault((each.blamed, each.message), claim)) is not claim:
            origins[claim] = origin
    kept = {claim: each for claim, each in explained.items() if claim not in origins}
    return kept | {first[index]: each for index, each in found.own.items()}, origins


def _of_a_table(models: ModelPair, found: _Regions) -> None:
    """Where A has one table for two of B's, the fault is at that table, and not at the calls that apply it."""
    graph, regions = models.graphs["a"], models.regions
    weights = [index for index, each in found.own.items() if each.cause == "weights"]
    blamed = {pair.a.piece.parameter: index for index in weights for pair in models.unequal_weights(regions[index])}
    for index in [index for index, each in found.own.items() if each.table]:
        operands = table_operands(graph, regions[index].a.calls[-1])
        if operands and (name := stored_table(graph, operands[0])[0]) in blamed:
            found.merge(index, blamed[name])


def _of_a_rotary_layout(models: ModelPair, found: _Regions) -> None:
    """Two sides that turn other pairs of features differ in a handful of calls. Those are one mistake."""
    for index, explanation in list(found.own.items()):
        if index not in found.own or explanation.cause != "definition":
            continue
        region = models.regions[index]
        a, b = (next(rotary_cuts(models.graphs[side], region.subgraph(side).calls), None) for side in SIDES)
        if not (a and b) or a[0] == b[0]:
            continue
        message = (
            f"The rotary embeddings turn other features together: {models.name('a')} takes {PAIRS[a[0]]}, "
            f"and {models.name('b')} {PAIRS[b[0]]}."
        )
        fix = "Use one layout on both sides, or permute the rows of each head in the query and key weights."
        found.own[index] = Explanation(message, a[1].place, b[1].place, fix=fix, kind=message)
        for other, each in list(found.own.items()):
            if each.cause == "definition" and each.table != "other base" and models.regions[other].a.output in a[2]:
                found.merge(other, index)


def _of_a_layout(models: ModelPair, found: _Regions) -> None:
    """The layout of two values that differ is a guess, so its consequences say nothing new."""
    for index, each in list(found.own.items()):
        origin = layout_origin(models, models.regions[index]) if each.cause == "definition" else None
        if origin and found.origin_of(origin.index) in found.own:
            found.merge(index, origin.index)


def _of_a_moved_call(models: ModelPair, found: _Regions) -> None:
    for index, each in list(found.own.items()):
        if index in found.own and (later := _moved_to(models, models.regions[index], found.own)):
            found.own[index] = _moved(models, models.regions[index], each, later)
            found.merge(later.index, index)


def _of_one_call(models: ModelPair, found: _Regions) -> None:
    """A recurrent layer's results and its last state end two regions, as do two readers of an extra call."""
    blamed: dict[tuple[SideName, int], int] = {}
    extras: set[tuple[SideName, int]] = set()
    for index, each in list(found.own.items()):
        if each.cause != "definition":
            continue
        region, aligned = models.regions[index], align_calls(models, models.regions[index])
        extra = {(side, call.index) for side in SIDES for call in aligned.unmatched(side) if not aligned.differing}
        own = [(side, call) for side in SIDES for call in models.computing(region, side) if call.place == each.at(side)]
        extras |= extra
        for side, call in own:
            if (side, call.index) in blamed and (len(call.outputs) > 1 or (side, call.index) in extras):
                found.merge(index, blamed[side, call.index])
        blamed = dict.fromkeys(extra | {(side, call.index) for side, call in own}, index) | blamed


def _of_shared_weights(models: ModelPair, found: _Regions) -> None:
    first: dict[frozenset[tuple[str, str]], int] = {}
    for index, each in list(found.own.items()):
        pairs = models.unequal_weights(models.regions[index])
        if each.cause == "weights":
            names = frozenset((pair.a.piece.parameter, pair.b.piece.parameter) for pair in pairs)
            found.merge(index, first.setdefault(names, index))


def _only_side(models: ModelPair, region: Region) -> SideName | None:
    aligned = align_calls(models, region)
    sides = [side for side in SIDES if aligned.unmatched(side)]
    return sides[0] if len(sides) == 1 and not aligned.only_moves else None


def _moved_to(models: ModelPair, region: Region, found: Mapping[int, Explanation]) -> Region | None:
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


def _moved(models: ModelPair, region: Region, first: Explanation, later: Region) -> Explanation:
    side: SideName = "a" if _only_side(models, region) == "a" else "b"
    early, late = align_calls(models, region).unmatched(side), align_calls(models, later).unmatched(opposite(side))
    places = {side: early[-1].place, opposite(side): late[-1].place}
    message = (
        f"{models.name(side)} calls {call_names(early)} earlier than {models.name(opposite(side))} calls "
        f"{call_names(late)}, and in this other order, or with these arguments, the result differs."
    )
    fix = "Make the call at the same point, with the same arguments, on both sides."
    return replace(
        first, message=sentence(message), a=places["a"], b=places["b"], fix=fix, verified=False, kind=message, rule=None
    )
