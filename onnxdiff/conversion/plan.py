"""How the weights that ran in A are made of those that ran in B: by rearranging where that does, else by formulas."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np

from onnxdiff.conversion.applying import Shapes
from onnxdiff.conversion.computed_weights import as_parameters, computed_weights, parts_for
from onnxdiff.conversion.folding import SUMS, Block, NoConversion, blocks_of, folded
from onnxdiff.conversion.formulas import Formula, evaluated, is_rearranged, sources_of, substituted
from onnxdiff.conversion.rearranging import formulas_of
from onnxdiff.conversion.unsynced import Unpaired, left_unpaired, without_blame, without_gradients
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import label
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result
from onnxdiff.core.text import counted, listed
from onnxdiff.match.slices import WeightSlice
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.uses import Use, uses_by_call
from onnxdiff.match.weights import Pairing, WeightPair, pair_weights

Pinned = Sequence[tuple[str, str]]


@dataclass
class Plan:
    pairs: Sequence[WeightPair] = ()
    computed: dict[str, Formula] = field(default_factory=dict)
    """By A's key, what no rearranging gives."""
    apart: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    """The keys of A and B that have no counterpart one to one. Pairing them would only mislead."""
    blocks: list[tuple[Block, Block]] = field(default_factory=list)
    """Those that were folded, or could not be."""
    notes: list[Finding] = field(default_factory=list)
    impossible: list[Finding] = field(default_factory=list)
    """Where no conversion exists."""
    unsynced: tuple[Sequence[Unpaired], Sequence[Unpaired]] = ((), ())
    """The weights of A that got no values, and those of B that gave none."""
    ruled: set[Place] = field(default_factory=set)
    """A's calls that read a weight which only a stated formula gives, and which so has no partner."""

    def weights(self, a: Capture, b: Capture) -> Mapping[str, np.ndarray]:
        # A tied weight goes by its first use, even where only a later one differs.
        changing = {pair.a.piece.parameter for pair in differing(self.pairs, a, b)}
        rearranged = TransferredWeights((pair for pair in self.pairs if pair.a.piece.parameter in changing), a, b)
        return ChainMap(cast(Any, Evaluated(self.computed, a, b)), cast(Any, rearranged))

    def formulas(self, a: Capture, b: Capture) -> dict[str, Formula]:
        return formulas_of(self.pairs, shapes_of(a), shapes_of(b)) | self.computed

    def pairing(self, a: Graph, b: Graph, pinned: Pinned) -> Pairing:
        """For the comparison, once A has the weights. The parts of two computed weights pair where they were copied."""
        pairing = pair_weights(without(a, self.apart[0]), without(b, self.apart[1]), pinned)
        copies = {key: x for key, x in self.computed.items() if is_rearranged(x)}
        uses = [
            {x.piece.parameter: x for own in uses_by_call(g).values() for x in own} if copies else {} for g in (a, b)
        ]

        def whole(use: Use, graph: Graph, transposed: bool) -> Use:
            shape = graph.shape(use.piece.parameter)
            return replace(use, piece=WeightSlice(use.piece.parameter, shape[:: -1 if transposed else 1], transposed))

        parts = [
            WeightPair(whole(uses[0][key], a, formula.endswith(".T")), whole(uses[1][source], b, False))
            for key, formula in copies.items()
            if key in uses[0] and (source := sources_of(formula)[0]) in uses[1]
        ]
        pairs = sorted([*pairing.pairs, *parts], key=lambda pair: pair.a.call.index)
        anchors = (
            calls
            for own, other in self.blocks
            for x, y in product(own.keys, other.keys)
            for calls in zip(a.consumers.get(x, ()), b.consumers.get(y, ()), strict=False)
        )
        return replace(pairing, pairs=tuple(pairs), anchors=tuple(anchors))

    def absorbed(self, b: Graph) -> set[int]:
        """The calls of B that A's one layer stands for, besides the largest kernel's."""
        found: set[int] = set()
        for own, other in self.blocks:
            inside = {call.index for key in other.keys for call in b.consumers.get(key, ())}
            for call in b.calls if len(other.branches) > 1 else ():
                producers = {b.producer[x].index if x in b.producer else None for x in call.inputs}
                if label(call.place.op) in SUMS and inside.issuperset(producers):
                    inside.add(call.index)
            if own.main.piece.parameter in self.computed:
                found |= inside - {call.index for call in b.consumers.get(other.main.piece.parameter, ())}
        return found

    def added_to(self, result: Result) -> Result:
        """Where no conversion exists, A kept its own weights, so what the comparison found there says nothing."""
        for finding in self.impossible:
            regions = [index for index, region in enumerate(result.regions) if finding.a in region.a]
            # With no finding there, --ignore names it, or the weights that A came with are right after all.
            if effects := [each for each in result.findings if each.region in regions]:
                result = result.reworded(partial(_in_place_of, effects[0].region, finding))
        result = without_gradients(without_blame(result, *self.unsynced), self.ruled)
        unpaired = {
            side: tuple(name for name in names if name not in self.apart[side == "b"])
            for side, names in result.coverage.unpaired_parameters.items()
        }
        coverage = replace(result.coverage, unpaired_parameters=unpaired)
        return replace(result, notes=(*result.notes, *self.notes), coverage=coverage)


def _in_place_of(region: int | None, cause: Finding, effect: Finding) -> Finding:
    return replace(cause, region=region, faults=effect.faults) if effect.region == region else effect


class Evaluated(Mapping[str, np.ndarray]):
    """The formulas' values, in A's dtypes. Each is made when it is asked for."""

    def __init__(self, formulas: Mapping[str, Formula], a: Capture, b: Capture) -> None:
        self._formulas, self._values, self._tensors = formulas, a.values, b.tensors

    def __getitem__(self, key: str) -> np.ndarray:
        array = evaluated(self._formulas[key], self._tensors).read()
        return np.asarray(array, self._values[key].dtype, order="C")

    def __iter__(self) -> Iterator[str]:
        return iter(self._formulas)

    def __len__(self) -> int:
        return len(self._formulas)


def plan_for(a: Graph, b: Graph, pinned: Pinned, *, fold: bool, stated: Mapping[str, Formula] | None = None) -> Plan:
    """The `stated` formulas go before all that the structure says."""
    plan = _by_structure(a, b, pinned, fold=fold)
    if stated:
        # Those that the structure finds too stay paired, so that their gradients and updates are compared.
        found = plan.formulas(a.capture, b.capture)
        own = {key for key, formula in stated.items() if formula != found.get(key)}
        # A source that the structure shares out, as a packed matrix is, stays there for the other keys.
        takers = Counter(source for formula in found.values() for source in sources_of(formula))
        wanted = {source for key in own for source in sources_of(stated[key])}
        others = {source for key in found.keys() - own for source in sources_of(found[key])}
        sources = {source for source in wanted if takers[source] < 2 or source not in others}
        plan = _by_structure(without(a, own), without(b, sources), pinned, fold=fold) if own else plan
        paired = plan.formulas(a.capture, b.capture)
        overruled = {key: formula for key, formula in stated.items() if formula != paired.get(key)}
        plan.pairs = [pair for pair in plan.pairs if pair.a.piece.parameter not in overruled]
        plan.computed |= overruled
        plan.apart[0].update(overruled)
        plan.apart[1].update(sources)
        plan.ruled = {call.place for key, x in overruled.items() if not is_rearranged(x) for call in a.consumers[key]}
    used = plan.apart[1].union(*map(sources_of, plan.computed.values()))
    plan.unsynced = left_unpaired(a, "a", plan.pairs, plan.apart[0]), left_unpaired(b, "b", plan.pairs, used)
    return plan


def _by_structure(a: Graph, b: Graph, pinned: Pinned, *, fold: bool) -> Plan:
    made_a, made_b = computed_weights(a), computed_weights(b)
    graphs = as_parameters(a, made_a), as_parameters(b, made_b)
    plan = Plan(pair_weights(*graphs, pinned).pairs)
    if fold:
        _fold(plan, *graphs, pinned)
    # A table that B's checkpoint leaves out is one that A must work out for itself too.
    pairs = [pair for pair in plan.pairs if pair.b.piece.parameter not in b.capture.unsaved]
    indirect = {x.a.piece.parameter for x in pairs if x.a.piece.parameter in made_a or x.b.piece.parameter in made_b}
    plan.pairs = [pair for pair in pairs if pair.a.piece.parameter not in indirect]
    spelled = formulas_of(
        (x for x in pairs if x.a.piece.parameter in indirect), *(shapes_of(x.capture) for x in graphs)
    )
    wanted, plan.computed = spelled | plan.computed, {}
    for key, formula in wanted.items():
        if key not in made_a:
            plan.computed[key] = substituted(formula, {name: each.formula for name, each in made_b.items()})
        elif parts := parts_for(made_a[key], formula, made_b, a.capture, b.capture):
            plan.computed |= parts
        else:
            place, why = a.consumers[key][0].place, "its weight has a spectral norm of one, and b's need not"
            other = next((pair.b.call.place for pair in pairs if pair.a.piece.parameter == key), None)
            plan.impossible.append(_no_conversion(place, other, why))
    plan.apart[0].update(plan.computed)
    plan.apart[1].update(*map(sources_of, spelled.values()))
    for keys, made, graph in zip(plan.apart, (made_a, made_b), (a, b), strict=True):
        kept = [key for key, value in graph.capture.state.items() if value in made]  # Paddle stores the result too.
        keys.update(kept, *(sources_of(each.formula) for each in made.values()))
    return plan


def without(graph: Graph, keys: Collection[str]) -> Graph:
    """The graph with these parameters as constants, which are not paired."""
    if not keys:
        return graph
    values = {name: replace(x, kind="constant") if name in keys else x for name, x in graph.capture.values.items()}
    return Graph(replace(graph.capture, values=values), graph.outputs)


def shapes_of(capture: Capture) -> Shapes:
    return {name: value.shape for name, value in capture.values.items() if value.kind == "parameter"}


def _fold(plan: Plan, a: Graph, b: Graph, pinned: Pinned) -> None:
    # A bias that only one layer of a pair has may have been given to another layer.
    layers = {(pair.a.call.index, pair.b.call.index) for pair in plan.pairs if pair.a.kind != "shift"}
    weighted = {own for own, _ in layers}
    sound = [x for x in plan.pairs if x.a.call.index not in weighted or (x.a.call.index, x.b.call.index) in layers]
    paired = [{getattr(pair, side).piece.parameter for pair in sound if pair.layout} for side in "ab"]
    left = [
        {key for key in shapes_of(x.capture) if x.consumers[key]} - own for x, own in zip((a, b), paired, strict=True)
    ]
    if not any(left):
        return
    blocks = blocks_of(a), blocks_of(b)
    keys = [{key for block in each.values() for key in block.keys} for each in blocks]
    if not (unpaired := (left[0] & keys[0]) | (left[1] & keys[1])):
        return
    outlines = pair_weights(without(a, keys[0] - set(blocks[0])), without(b, keys[1] - set(blocks[1])), pinned).pairs
    done: list[tuple[Block, Block]] = []
    for pair in outlines:
        own, other = blocks[0].get(pair.a.piece.parameter), blocks[1].get(pair.b.piece.parameter)
        # The rest of the last layer that ran, such as its BatchNorm, may have been still to come.
        if not (own and other) or (a.capture.failure and pair is outlines[-1]):
            continue
        try:
            formulas = folded(own, other, unpaired)
        except NoConversion as why:
            plan.impossible.append(_no_conversion(own.main.call.place, other.main.call.place, str(why)))
            plan.blocks.append((own, other))
            plan.apart[0].update(own.keys)
            plan.apart[1].update(other.keys)
            continue
        if formulas:
            done.append((own, other))
            plan.computed |= formulas
            plan.apart[0].update(formulas)
            # A bias of zero is only spelt with B's mean, which still has its counterpart.
            plan.apart[1].update(*(sources_of(each) for each in formulas.values() if not each.startswith("0 *")))
    plan.blocks += done
    if plan.blocks:
        plan.pairs = pair_weights(without(a, plan.apart[0]), without(b, plan.apart[1]), pinned).pairs
    if done:
        names = [own.main.call.place.module or "the model" for own, _ in done]
        message = (
            f"The two models split {counted(len(done), 'layer')} differently into kernels, biases and BatchNorms: "
            f"{listed(names, 4)}. b's were folded into a's. That holds in eval mode, and they would train differently."
        )
        plan.notes.append(Finding("weights", message, done[0][0].main.call.place, done[0][1].main.call.place))


def _no_conversion(a: Place, b: Place | None, why: str) -> Finding:
    message = f"No conversion of b's weights exists for this layer: {why}."
    return Finding("definition", message, a, b, fix="Build the layer alike on both sides.", kind=message)
