"""Both sides' backward pass through a group of regions, on the same input and the same upstream gradient."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.backward import BackwardPass, TrialBuilder, seeded
from onnxdiff.judge.model_pair import SIDES, ModelPair, Setup, without_dropout
from onnxdiff.judge.training.second_order import takes_gradient
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.autograd import Differentiate, Gradients
from onnxdiff.reference.formats import is_float
from onnxdiff.sides.side import both


@dataclass(frozen=True)
class Target:
    """Something that both sides have a gradient for: a value that enters the group, or a pair of weights."""

    keys: Mapping[SideName, tuple[Hashable, ...]]
    """The leaves that stand for it: earlier regions by their index, or a parameter by its name."""
    pair: WeightPair | None = None

    @property
    def sources(self) -> set[int]:
        return {key for keys in self.keys.values() for key in keys if isinstance(key, int)}


class GradientContext:
    """Makes the groups of one comparison."""

    def __init__(self, models: ModelPair, setup: Setup, differentiate: Mapping[SideName, Differentiate]) -> None:
        self.models, self.setup, self.differentiate = models, setup, differentiate
        captures = models.sides["a"].capture, models.sides["b"].capture
        self.unequal = set(differing(models.weights, *captures))
        self.transferred = TransferredWeights(
            [pair for pair in models.weights if setup.same_weights and pair in self.unequal], *captures
        )
        self.pairs: dict[str, list[WeightPair]] = defaultdict(list)
        for pair in models.weights:
            if pair.layout:
                self.pairs[pair.a.piece.parameter].append(pair)

    def ends_in_output(self, region: Region) -> bool:
        return all(region.subgraph(side).output in self.models.graphs[side].outputs for side in SIDES)


@dataclass(frozen=True)
class Group:
    context: GradientContext
    indices: Collection[int]
    live: Container[int]
    """The earlier regions whose values take a gradient."""
    substitutes: Mapping[int, np.ndarray] = field(default_factory=dict)

    @cached_property
    def regions(self) -> list[Region]:
        return [self.context.models.regions[index] for index in sorted(self.indices)]

    @cached_property
    def sources(self) -> list[int]:
        return sorted({source for region in self.regions for source in region.sources} - set(self.indices))

    @cached_property
    def exits(self) -> list[Region]:
        models, inside = self.context.models, set(self.indices)
        return [
            region
            for region in self.regions
            if self.context.ends_in_output(region) or not inside.issuperset(models.readers[region.index] or [-1])
            if all(is_float(models.recorded(region, side).dtype) for side in SIDES)
        ]

    def calls(self, side: SideName) -> list[Call]:
        return list({call.index: call for region in self.regions for call in region.subgraph(side).calls}.values())

    @cached_property
    def trials(self) -> dict[SideName, BackwardPass]:
        return {side: self._trial(side) for side in SIDES}

    @cached_property
    def gradients(self) -> dict[SideName, Gradients]:
        """Raises `NotEvaluable` where a side cannot take them."""

        def of(trial: BackwardPass) -> Gradients:
            needed = self.exits and any(trial.program.wanted)
            return trial.run() if needed else Gradients((None,) * len(trial.program.wanted))

        a, b = self.trials.values()
        return dict(zip(SIDES, both(lambda: of(a), lambda: of(b)), strict=True))

    @cached_property
    def arrived(self) -> dict[SideName, dict[Hashable, np.ndarray]]:
        return {
            side: {
                key: array for key, array in zip(self.trials[side].keys, found.arrays, strict=True) if array is not None
            }
            for side, found in self.gradients.items()
        }

    @cached_property
    def targets(self) -> list[Target]:
        models, keys = self.context.models, {side: self.trials[side].keys for side in SIDES}
        entering: dict[str, list[int]] = defaultdict(list)
        for source in self.sources:
            if source in self.live:
                entering[models.regions[source].b.output].append(source)
        found = [Target(dict.fromkeys(SIDES, tuple(sources))) for sources in entering.values()]
        calls = {side: {call.index for call in self.calls(side)} for side in SIDES}
        second_order = any(map(takes_gradient, self.calls("a")))
        seen = set()
        for pair in (pair for key in keys["a"] if isinstance(key, str) for pair in self.context.pairs.get(key, ())):
            names = {side: getattr(pair, side).piece.parameter for side in SIDES}
            here = pair.a.call.index in calls["a"] and pair.b.call.index in calls["b"]
            trained = any(models.sides[side].capture.values[names[side]].requires_grad for side in SIDES)
            identity = (*names.values(), id(pair.a.piece.index), id(pair.b.piece.index))
            if trained and identity not in seen and (here or (second_order and names["b"] in keys["b"])):
                seen.add(identity)
                found.append(Target({side: (name,) for side, name in names.items()}, pair))
        return found

    def view(self, target: Target, side: SideName, arrays: Mapping[Hashable, np.ndarray]) -> np.ndarray:
        """A side's gradient for a target, in an arrangement that both sides share. What did not arrive is zero."""
        models = self.context.models
        if (pair := target.pair) is not None:
            assert pair.layout is not None
            piece = getattr(pair, side).piece
            if piece.parameter not in arrays:
                return np.zeros(pair.layout.shape, np.float32)
            array = piece.read(arrays)
            return array if side == "a" else pair.layout.to_a(array)
        shape = models.recorded(models.regions[min(target.sources)], "b").shape
        parts = [
            models.regions[source].layout.to_b(arrays[source], shape) if side == "a" else arrays[source]
            for source in target.sources
            if source in arrays
        ]
        return np.asarray(sum(parts[1:], parts[0])) if parts else np.zeros(shape, np.float32)

    def moved(self, change: Callable[[int, np.ndarray], np.ndarray]) -> "Group":
        """The same group, with the floats that enter it changed."""
        models = self.context.models
        values = {
            source: models.feed(source, "b", self.context.setup) for source in self.sources if source in self.live
        }
        return replace(self, substitutes={source: change(source, array) for source, array in values.items()})

    @cached_property
    def _upstream(self) -> dict[int, np.ndarray]:
        return {each.index: seeded(each.index, self.context.models.recorded(each, "b").shape) for each in self.exits}

    def _trial(self, side: SideName) -> BackwardPass:
        context, builder = self.context, TrialBuilder()
        models, capture = context.models, context.models.sides[side].capture
        setup = replace(context.setup, substitutes=self.substitutes)
        ends: dict[int, Hashable] = {}

        def key_of(region: Region, reader: int | None, value: str) -> Hashable:
            source = region.subgraph(side).feeds.get((reader, value))
            if source in ends:
                return ends[source]
            if source is None and (region.index, value) in builder:
                return region.index, value
            key = value if source is None else source
            if key not in builder:
                own = capture.tensors[value]
                if source is None:
                    array = context.transferred[value] if side == "a" and value in context.transferred else own
                    builder.leaf(key, array, wanted=capture.values[value].requires_grad)
                else:
                    builder.leaf(
                        key, models.feed(source, side, setup).astype(own.dtype, copy=False), wanted=source in self.live
                    )
            return key

        for region in self.regions:
            for call in region.subgraph(side).calls:
                operands = [key_of(region, call.index, value) for value in call.inputs]
                builder.call(call, operands, [(region.index, value) for value in call.outputs], without_dropout(call))
            ends[region.index] = key_of(region, None, region.subgraph(side).output)
        upstream = []
        for region in self.exits:
            shapes = [models.recorded(region, each).shape for each in SIDES]
            if shapes[0] != region.layout.shape:
                raise NotEvaluable("the two sides' values differ in shape here")
            array = self._upstream[region.index]
            upstream.append((ends[region.index], region.layout.to_a(array) if side == "a" else array))
        return builder.build(context.differentiate[side], upstream)
