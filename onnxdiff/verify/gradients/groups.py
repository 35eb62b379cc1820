"""Both sides' backward pass through a group of regions, on the same input and the same upstream gradient."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import seeded
from onnxdiff.core.operations import label
from onnxdiff.core.program import BackwardPass, Gradients, without_dropout
from onnxdiff.core.regions import Region, joint_program
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.weights import WeightPair
from onnxdiff.sides.side import both
from onnxdiff.verify.changes import OtherValues
from onnxdiff.verify.experiment import Experiment


@dataclass(frozen=True)
class Target:
    """Something that both sides have a gradient for: a value that enters the group, or a pair of weights."""

    keys: Mapping[SideName, tuple[Hashable, ...]]
    """The leaves that stand for it: earlier regions by their index, or a parameter by its name."""
    pair: WeightPair | None = None

    @property
    def sources(self) -> set[int]:
        return {key for keys in self.keys.values() for key in keys if isinstance(key, int)}


def takes_gradient(call: Call) -> bool:
    return label(call.place.op) == "grad"


class GradientContext:
    """Makes the groups of one comparison."""

    def __init__(self, plain: Experiment) -> None:
        self.plain = plain
        self.models = models = plain.models
        captures = models.sides["a"].capture, models.sides["b"].capture
        self.unequal = set(differing(models.weights, *captures))
        self.transferred = TransferredWeights(
            [pair for pair in models.weights if plain.same_weights and pair in self.unequal], *captures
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
    def passes(self) -> dict[SideName, BackwardPass]:
        return {side: self._backward_pass(side) for side in SIDES}

    @cached_property
    def gradients(self) -> dict[SideName, Gradients]:
        """Raises `NotEvaluable` where a side cannot take them."""
        passes = self.passes

        def of(side: SideName) -> Gradients:
            needed = self.exits and passes[side].wanted
            return self.context.models.sides[side].gradients(passes[side]) if needed else Gradients({})

        return dict(zip(SIDES, both(lambda: of("a"), lambda: of("b")), strict=True))

    @property
    def arrived(self) -> dict[SideName, Mapping[Hashable, np.ndarray]]:
        return {side: found.arrays for side, found in self.gradients.items()}

    @cached_property
    def targets(self) -> list[Target]:
        models, keys = self.context.models, {side: self.passes[side].leaves for side in SIDES}
        entering: dict[str, list[int]] = defaultdict(list)
        for source in self.sources:
            if source in self.live:
                entering[models.regions[source].b.output].append(source)
        found = [Target(dict.fromkeys(SIDES, tuple(sources))) for sources in entering.values()]
        calls = {side: {call.index for call in self.calls(side)} for side in SIDES}
        second_order = any(map(takes_gradient, self.calls("a")))
        seen = set()
        for pair in (pair for key in keys["a"] if isinstance(key, str) for pair in self.context.pairs.get(key, ())):
            names = {side: pair[side].piece.parameter for side in SIDES}
            here = pair.a.call.index in calls["a"] and pair.b.call.index in calls["b"]
            trained = any(models.sides[side].capture.values[names[side]].requires_grad for side in SIDES)
            identity = (*names.values(), id(pair.a.piece.offsets), id(pair.b.piece.offsets))
            if trained and identity not in seen and (here or (second_order and names["b"] in keys["b"])):
                seen.add(identity)
                found.append(Target({side: (name,) for side, name in names.items()}, pair))
        return found

    def view(self, target: Target, side: SideName, arrays: Mapping[Hashable, np.ndarray]) -> np.ndarray:
        """A side's gradient for a target, in an arrangement that both sides share. What did not arrive is zero."""
        models = self.context.models
        if (pair := target.pair) is not None:
            assert pair.layout is not None
            piece = pair[side].piece
            if piece.parameter not in arrays:
                return np.zeros(pair.layout.shape, np.float32)
            array = piece.read({piece.parameter: arrays[piece.parameter]})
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
        values = {source: self.context.plain.feed(source, "b") for source in self.sources if source in self.live}
        return replace(self, substitutes={source: change(source, array) for source, array in values.items()})

    @cached_property
    def _upstream(self) -> dict[int, np.ndarray]:
        return {each.index: seeded(each.index, self.context.models.recorded(each, "b").shape) for each in self.exits}

    def _backward_pass(self, side: SideName) -> BackwardPass:
        context, models = self.context, self.context.models
        capture, experiment = models.sides[side].capture, context.plain.changed(OtherValues(self.substitutes))
        if any(models.recorded(region, "a").shape != region.layout.shape for region in self.exits):
            raise NotEvaluable("the two sides' values differ in shape here")

        def leaf(key: str | int) -> np.ndarray:
            if isinstance(key, int):
                return experiment.feed(key, side).astype(models.recorded(models.regions[key], side).dtype, copy=False)
            return context.transferred[key] if side == "a" and key in context.transferred else capture.tensors[key]

        return BackwardPass.of(
            joint_program(self.regions, side, self.exits).overriding(without_dropout),
            leaf,
            lambda key: key in self.live if isinstance(key, int) else capture.values[key].requires_grad,
            (r.layout.to_a(self._upstream[r.index]) if side == "a" else self._upstream[r.index] for r in self.exits),
        )
