"""Draw other values for the regions, by running B's recorded calls on fresh inputs and on fresh constant weights.

Drawing each region's operands apart would break what ties them, as a mean is tied to its values.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxdiff.core.arrays import blocks, is_float, real
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import calls_behind
from onnxdiff.core.program import Instruction, Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.views import read, unread, view_of
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.match.transfer import TransferredWeights, differing

_MOST_KEPT = 256 << 20
FILL = -1e3
"""Values below this are a mask's."""


class FreshValues(Mapping[int, np.ndarray]):
    """By region, arranged as in B. Each is computed when it is asked for."""

    def __init__(self, models: ModelPair, given: Mapping[str, np.ndarray], seed: int) -> None:
        self._regions, self._side = models.regions, models.sides["b"]
        capture, random = self._side.capture, np.random.default_rng(seed)
        self._drawn = {**{name: redrawn(capture.tensors[name], random) for name in capture.inputs.values()}, **given}
        self._known: dict[str, np.ndarray] = {}
        self._graph, self._seed = models.graphs["b"], seed

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self._regions):
            raise KeyError(index)
        wanted = self._regions[index].b.output
        calls = calls_behind(self._side.capture, [wanted], self._known)
        # The latest values stay, since the next region that is asked for is as a rule one soon after this.
        kept, room = [wanted], _MOST_KEPT
        for name in (name for call in reversed(calls) for name in call.outputs):
            if (room := room - self._side.capture.tensors[name].nbytes) > 0:
                kept.append(name)
        self._known |= zip(kept, map(read, Program.of(calls, kept).run(self._step, self._leaf)), strict=True)
        found = self._known[wanted]
        while sum(array.nbytes for array in self._known.values()) > 2 * _MOST_KEPT:
            del self._known[next(iter(self._known))]
        return found

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._regions)))

    def __len__(self) -> int:
        return len(self._regions)

    def _leaf(self, name: str) -> Any:
        return next(
            unread(each, name) for each in (self._known, self._drawn, self._side.capture.tensors) if name in each
        )

    def _step(self, each: Instruction, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        """A call that cannot be run again, or whose shapes follow its data, keeps its recorded results."""
        recorded = [self._side.capture.tensors[name] for name in each.call.outputs]
        with suppress(NotEvaluable):
            results = self._side.plain(each, operands)
            if [x.shape for x in results] == [x.shape for x in recorded]:
                return [*map(self._varied, results)] if self._looks_up(each.call) else results
        return recorded

    def _looks_up(self, call: Call) -> bool:
        """Whether the call takes rows of a learned table by their numbers."""
        graph, indices = self._graph, self._graph.data_inputs(call)
        learned = any(x in graph.parameter_views and x not in graph.tables for x in call.inputs)
        return learned and bool(indices) and not any(is_float(graph.capture.values[x].dtype) for x in indices)

    def _varied(self, rows: np.ndarray) -> np.ndarray:
        """Shuffling a short or sorted prompt gives nothing new. A gain by feature does, and keeps equal rows equal."""
        gains = np.random.default_rng(self._seed).uniform(0.5, 1.5, rows.shape[-1:])
        return np.asarray(real(rows) * gains).astype(rows.dtype) if is_float(rows.dtype) else rows


class FreshInputs:
    """The draws of one comparison."""

    def __init__(self, models: ModelPair, setup: Setup) -> None:
        self._models, self._setup = models, setup

    @cached_property
    def setups(self) -> list[Setup]:
        drawn = (FreshValues(self._models, self.weights["b"], seed) for seed in (1, 2))
        return [replace(self._setup, substitutes=values, weights=self.weights) for values in drawn]

    def with_masks_inverted(self, start: Region, later: Iterable[int]) -> Setup | None:
        """For the mask inputs that later regions read. One that `start` reads too may be what makes it differ."""
        capture, regions = self._models.sides["b"].capture, self._models.regions
        masks = {
            name: array
            for name in capture.inputs.values()
            if (array := capture.tensors[name]).any() and not array.all() and np.isin(array, (0, 1)).all()
        }

        def read_by(values: list[str]) -> set[str]:
            return {*values, *(name for call in calls_behind(capture, values) for name in call.inputs)}

        if not masks:
            return None
        own = read_by([start.b.output, *(regions[index].b.output for index in start.sources)])
        names = masks.keys() & read_by([regions[index].b.output for index in later]) - own
        inverted = {name: (masks[name] == 0).astype(masks[name].dtype) for name in names}
        values = FreshValues(self._models, {**self.weights["b"], **inverted}, 1)
        return replace(self.setups[0], substitutes=values) if names else None

    @cached_property
    def weights(self) -> dict[SideName, Mapping[str, np.ndarray]]:
        """Other values for the weights that are zero or constant on both sides, as freshly built ones are."""
        a, b = (self._models.sides[side].capture for side in SIDES)
        unequal = {
            pair.b.piece.parameter for pair in differing(self._models.weights, a, b) if not self._setup.same_weights
        }
        random, drawn = np.random.default_rng(0), {}
        for pair in self._models.weights:
            name = pair.b.piece.parameter
            view = view_of(b.tensors, name)
            if not pair.layout or name in unequal or not is_float(view.dtype):
                continue
            if view.computed(is_constant):
                array = view.read()
                first = float(array.flat[0])
                # A buffer of ones that is no statistic may be a mask.
                if b.values[name].requires_grad or pair.b.kind in ("mean", "variance") or not first:
                    low = 0.0 if pair.b.kind == "variance" else -0.5
                    drawn[name] = np.asarray(first + random.uniform(low, 0.5, array.shape) * (abs(first) or 1)).astype(
                        array.dtype
                    )
            elif b.values[name].requires_grad and view.computed(_has_idle_channels):
                array = view.read()
                drawn[name] = np.where(array == 0, random.uniform(-0.5, 0.5, array.shape), array).astype(array.dtype)
        pairs = [pair for pair in self._models.weights if pair.b.piece.parameter in drawn]
        return {"a": TransferredWeights(pairs, a, replace(b, tensors=drawn)), "b": drawn}


def is_constant(array: np.ndarray) -> bool:
    return bool(array.size) and all((block == array.flat[0]).all() for (block,) in blocks(array))


def _has_idle_channels(array: np.ndarray) -> bool:
    """A gain with zeros in it, as pruning leaves one."""
    return array.size in array.shape and not array.all()


def is_mask(array: np.ndarray) -> bool:
    """Of zeros and ones, or with the fill value of a mask that is added."""
    return bool(array.any() and (np.isin(array, (0, 1)).all() or not (np.abs(real(array)) < -FILL).all()))


def redrawn(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Other values of the same kind and range. Masks, positions and lengths stay as they are."""
    first, second = (random.permutation(array.ravel()).reshape(array.shape) for _ in range(2))
    if not is_float(array.dtype):
        steps = np.diff(real(np.atleast_1d(array)))
        return array if is_mask(array) or (steps >= 0).all() or (steps <= 0).all() else first
    if is_mask(array):
        return array
    if is_constant(array):
        moves = array.size > 1 or not array.any()  # A single number is as a rule a setting, but a zero hides much.
        return np.asarray(real(array) + random.uniform(0, 0.5, array.shape) * moves).astype(array.dtype)
    whole = (array == np.rint(array)).all()
    return first if whole else np.asarray(0.75 * real(first) + 0.25 * real(second)).astype(array.dtype)
