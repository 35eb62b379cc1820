"""Evaluate both sides of a region on the same input."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any, cast

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.program import Instruction, without_dropout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.views import View, read, unread
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator, Method, fetched
from onnxdiff.judge.recast import recast_type
from onnxdiff.match.outputs import OutputPair
from onnxdiff.match.transfer import TransferredWeights, both_pieces, differing
from onnxdiff.match.weights import WeightPair
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.reference.emulation import Emulation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.sampling import element_sizes

Formula = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
"""Gives a call's results from its operands."""


@dataclass(frozen=True)
class Setup:
    values: Method = "reference"
    data: SideName = "b"
    """Whose recorded values enter the region."""
    same_weights: bool = False
    """A takes B's weights."""
    recast: bool = True
    """Where one side holds a weight or an input in a narrower dtype, the other rounds its own alike."""
    own_dtype: Collection[str] = ()
    """The weights and inputs to which `recast` does not apply."""
    weights: Mapping[SideName, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """Other values for some parameters."""
    substitutes: Mapping[int, np.ndarray] = field(default_factory=dict)
    """Other values for some earlier regions, arranged as in B."""
    carried: Mapping[tuple[SideName, int], Bounded] = field(default_factory=dict)
    """A side's own result for an earlier region, which merges that region into this one."""
    overrides: Mapping[tuple[SideName, int], Arguments] = field(default_factory=dict)
    drawn: Mapping[tuple[SideName, int], np.ndarray] = field(default_factory=dict)
    """Results for some random calls."""
    formulas: Mapping[tuple[SideName, int], Formula] = field(default_factory=dict)
    """What to compute in place of some calls."""
    trusted: frozenset[tuple[SideName, int]] = frozenset()
    """Calls to evaluate by their fragments, whatever the audit says."""
    inexact: Collection[tuple[SideName, str]] = ()
    """Stored tables whose last bits do not count."""
    emulated: Emulation | None = None
    """A format to round the operands of products to."""


@dataclass(frozen=True)
class Outcome:
    deviation: Deviation | None
    """None where the shapes differ."""
    shapes: tuple[tuple[int, ...], tuple[int, ...]]

    @property
    def agrees(self) -> bool:
        return self.deviation is not None and self.deviation.agrees

    @property
    def evidence(self) -> str | None:
        return self.deviation.describe() if self.deviation else None

    @property
    def relative(self) -> float:
        if self.deviation is None or (self.deviation.excess == np.inf and not self.deviation.relative):
            return np.inf
        return self.deviation.relative


class ModelPair:
    def __init__(
        self,
        sides: Mapping[SideName, Evaluator],
        graphs: Mapping[SideName, Graph],
        regions: Sequence[Region],
        weights: Sequence[WeightPair],
        outputs: Sequence[OutputPair],
        absorbed: Container[int] = (),
    ) -> None:
        self.sides, self.graphs, self.regions, self.weights = sides, graphs, regions, weights
        self.outputs = outputs
        self.absorbed = absorbed
        """The calls of B whose weights the sync folded into another layer's. A does not lack them."""
        self.readers: dict[int, list[int]] = defaultdict(list)
        for region in regions:
            for source in region.sources:
                self.readers[source].append(region.index)
        self.paired = {side: {getattr(x, side).piece.parameter for x in weights if x.layout} for side in SIDES}
        """The parameters that have a partner of a fitting shape."""
        self._experts = {(side, getattr(x, side).call.index) for x in weights if x.expert is not None for side in SIDES}
        self._unequal: dict[int, list[WeightPair]] = defaultdict(list)
        self.recast: dict[tuple[SideName, str], np.dtype] = {}
        """Weights and inputs that one side holds in a narrower dtype."""
        for pair in differing(weights, sides["a"].capture, sides["b"].capture):
            if (dtype := recast_type(*both_pieces(pair, sides["a"].capture, sides["b"].capture))) is None:
                self._unequal[pair.a.call.index].append(pair)
            else:
                self.recast["a", pair.a.piece.parameter] = self.recast["b", pair.b.piece.parameter] = dtype
        for region in filter(lambda region: region.is_input, regions):
            if (dtype := recast_type(self.recorded(region, "a"), self.recorded(region, "b"))) is not None:
                self.recast["a", region.a.output] = self.recast["b", region.b.output] = dtype

    def name(self, side: SideName) -> str:
        """What the messages call a side."""
        own, other = (self.sides[s].framework.title for s in (side, opposite(side)))
        return f"side {side}" if own == other else own

    def ends(self) -> list[tuple[OutputPair, Region]]:
        """The region that each compared value ends. A later one of the same two values has the outputs' own layout."""
        last = {(region.a.output, region.b.output): region for region in self.regions}
        return [(pair, last[pair.a, pair.b]) for pair in self.outputs if pair.a and pair.b]

    def unequal_weights(self, region: Region) -> list[WeightPair]:
        return [pair for call in region.a.calls for pair in self._unequal.get(call.index, ())]

    def expert_calls(self, region: Region, side: SideName) -> list[Call]:
        return [call for call in region.subgraph(side).calls if (side, call.index) in self._experts]

    def routed(self, region: Region, setup: Setup) -> Setup:
        """A loop over experts holds only for the routing that it was recorded with. Behind a fault that is A's own."""
        loops = len(self.expert_calls(region, "a")) > len(self.expert_calls(region, "b"))
        shapes = all(self.recorded(self.regions[x], "a").shape == self.regions[x].layout.shape for x in region.sources)
        return replace(setup, data="a") if loops and shapes else setup

    def computing(self, region: Region, side: SideName) -> list[Call]:
        return [call for call in region.subgraph(side).calls if self.graphs[side].computes(call)]

    def recorded(self, region: Region, side: SideName) -> np.ndarray:
        return self.sides[side].capture.tensors[region.subgraph(side).output]

    def compare(self, region: Region, setup: Setup) -> Outcome:
        return self.outcome(region, self.result(region, "a", setup), self.result(region, "b", setup))

    def outcome(self, region: Region, a: Bounded, b: Bounded) -> Outcome:
        shapes = a.value.shape, b.value.shape
        if shapes[0] != region.layout.shape or a.value.size != b.value.size:
            return Outcome(None, shapes)
        return Outcome(deviation(a, b.rearranged(region.layout.to_a)), shapes)

    def result(self, region: Region, side: SideName, setup: Setup) -> Bounded:
        """One side's value for the region, in that side's own arrangement."""
        replays = not all(self.sides[s].trusts(call) for s in SIDES for call in region.subgraph(s).calls)
        take, in_loop = self.reader(region, side, setup, unread), bool(self.expert_calls(region, side))

        def leaf(key: str | int) -> Bounded | View:
            if isinstance(key, int):
                return setup.carried.get((side, key)) or exact(take(key))
            if (side, key) in setup.inexact:
                table = read(take(key)).astype(np.float64)
                # A sine near zero carries the rounding of its angle. A frequency is as exact as it is small.
                return Bounded(table, tolerances.LAST_BITS * (np.abs(table) if table.ndim < 2 else np.ones_like(table)))
            dtype = self.recast.get((side, key)) if setup.recast and key not in setup.own_dtype else None
            stored = take(key) if dtype is None else read(take(key)).astype(dtype)
            return stored if isinstance(stored, View) else exact(stored)

        def step(each: Instruction, inputs: list[Bounded | View]) -> Sequence[Bounded]:
            if (side, each.call.index) in setup.drawn:
                return [exact(setup.drawn[side, each.call.index])]
            if formula := setup.formulas.get((side, each.call.index)):
                return [exact(array) for array in formula([fetched(x).value for x in inputs])]
            if (side, each.call.index) in setup.trusted and each.call.fragment:
                return evaluate(each.call.fragment, [*map(fetched, inputs)], native=True)
            found = self.sides[side].bounded(
                each, inputs, setup.values, against_native=replays, emulated=setup.emulated
            )
            if in_loop and [x.shape for x in found] != [*map(self.graphs[side].shape, each.call.outputs)]:
                raise NotEvaluable("these inputs send the tokens to other experts than the recorded run did")
            return found

        program = region.subgraph(side).program.overriding(without_dropout)
        [result] = map(fetched, program.overriding(lambda x: setup.overrides.get((side, x.index), {})).run(step, leaf))
        if setup.values == "float64" and is_float(result.value.dtype):
            return Bounded(result.value, self.parting(region) / 2 * element_sizes(result.value))
        return result

    def through(self, indices: Iterable[int], setup: Setup) -> Iterator[tuple[Region, Bounded, Bounded]]:
        """Both sides' results for each of these regions, where each side goes on from its own."""
        carried = dict(setup.carried)
        for region in (self.regions[index] for index in sorted(indices)):
            a, b = (self.result(region, side, replace(setup, carried=carried)) for side in SIDES)
            carried["a", region.index], carried["b", region.index] = a, b
            yield region, a, b

    def unit(self, region: Region) -> float:
        """The coarsest unit roundoff of the values in it."""
        names = {
            side: [x for call in region.subgraph(side).calls for x in (*call.inputs, *call.outputs)] for side in SIDES
        }
        return formats.unit_of(self.sides[side].capture.values[name] for side in SIDES for name in names[side])

    def parting(self, region: Region) -> float:
        """The relative gap from which its two sides differ, whatever their bounds."""
        return max(tolerances.PARTED, tolerances.PARTED_IN_16_BITS * self.unit(region))

    def reader(
        self, region: Region, side: SideName, setup: Setup, take: Callable[[Any, str], Any] = getitem
    ) -> Callable[[str | int], np.ndarray]:
        """Gives the leaves of the side's program for this region. `take` gets a stored one from its mapping."""
        tensors = self.sides[side].capture.tensors
        stored = ChainMap(*cast(Any, (setup.weights.get(side, {}), self.weights_for(region, side, setup), tensors)))
        return lambda key: self.feed(key, side, setup) if isinstance(key, int) else take(stored, key)

    def weights_for(self, region: Region, side: SideName, setup: Setup) -> Mapping[str, np.ndarray]:
        transferred = self.unequal_weights(region) if side == "a" and setup.same_weights else []
        return TransferredWeights(transferred, self.sides["a"].capture, self.sides["b"].capture)

    def feed(self, source: int, side: SideName, setup: Setup) -> np.ndarray:
        region = self.regions[source]
        array = setup.substitutes.get(source, self.recorded(region, "b"))
        if setup.data == "a":
            own = self.recorded(region, "a")
            if own.shape != region.layout.shape:
                raise NotEvaluable("the two sides' values differ in shape here")
            array = region.layout.to_b(own, array.shape)
        elif array.dtype.kind == "f" and array.size and np.isnan(array.max()):
            # NaN equals NaN, which would let every fault behind it pass.
            array = np.where(np.isnan(array), np.random.default_rng(source).standard_normal(array.shape), array)
        own_type = self.recorded(region, side).dtype
        if not (is_float(own_type) and is_float(array.dtype)):
            # One side's mask of booleans can be the other's mask of zeros and ones.
            with np.errstate(invalid="ignore"):
                array = array.astype(own_type, copy=False)
        return region.layout.to_a(array) if side == "a" else array
