"""Draw other values for the regions, by running B's recorded calls on fresh inputs and on fresh constant weights.

Drawing each region's operands apart would break what ties them, as a mean is tied to its values.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float, real, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import around, redrawn
from onnxdiff.core.program import Instruction, Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.views import read, unread, view_of
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.verify.changes import OtherValues, OtherWeights
from onnxdiff.verify.experiment import Experiment, attempt
from onnxdiff.verify.model_pair import ModelPair

_MOST_SEARCHED = 60_000  # calls, in all the searches of one comparison
_OPAQUE_WORK = 100  # Such a call is replayed many times, and hidden code with the whole layer around it.
_MOST_KEPT = 256 << 20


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
        calls, _ = self._graph.between([(None, wanted)], lambda edge: edge[1] in self._known)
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

    def __contains__(self, index: object) -> bool:
        return index in range(len(self._regions))

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._regions)))

    def __len__(self) -> int:
        return len(self._regions)

    def _leaf(self, name: str) -> Any:
        return next(
            unread(each, name) for each in (self._known, self._drawn, self._side.capture.tensors) if name in each
        )

    def _step(self, each: Instruction, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Results of the recorded shapes, which are all that the later calls can take."""
        tensors = self._side.capture.tensors
        recorded = [tensors[name] for name in each.call.outputs]
        # Where a condition picks rows, the recorded condition picks as many of the fresh ones.
        with_conditions = [
            array if is_float(array.dtype) else tensors[name]
            for name, array in zip(each.call.inputs, operands, strict=True)
        ]
        for given in (operands, with_conditions):
            results = attempt(self._side.plain, each, given)
            if results and [x.shape for x in results] == [x.shape for x in recorded]:
                return [*map(self._varied, results)] if self._looks_up(each.call) else results
        if self._graph.tables.issuperset(each.call.inputs):
            return recorded
        random = np.random.default_rng([self._seed, each.call.index])
        return [redrawn(array, random) if is_float(array.dtype) else array for array in recorded]

    def _looks_up(self, call: Call) -> bool:
        """Whether the call takes rows of a learned table by their numbers."""
        graph, indices = self._graph, self._graph.data_inputs(call)
        learned = any(x in graph.parameter_views and x not in graph.tables for x in call.inputs)
        return learned and bool(indices) and not any(is_float(graph.capture.values[x].dtype) for x in indices)

    def _varied(self, rows: np.ndarray) -> np.ndarray:
        """Shuffling a short or sorted prompt gives nothing new. A gain by feature does, and keeps equal rows equal."""
        gains = np.random.default_rng(self._seed).uniform(0.5, 1.5, rows.shape[-1:])
        return np.asarray(real(rows) * gains).astype(rows.dtype) if is_float(rows.dtype) else rows


class FreshExperiments:
    """The plain experiment of one comparison, and the same on fresh values."""

    def __init__(self, plain: Experiment) -> None:
        self.plain, self.models = plain, plain.models
        self.work_left = _MOST_SEARCHED

    def charge(self, regions: Iterable[Region]) -> None:
        """For one step of a search. Work is counted and not timed, so that a slow machine gives the same verdict."""
        calls = (call for region in regions for side in SIDES for call in region.subgraph(side).calls)
        self.work_left -= sum(1 if call.fragment else _OPAQUE_WORK for call in calls)
        if self.work_left < 0:
            raise NotEvaluable("the search for an input that shows it took too long")

    @cached_property
    def values(self) -> list[FreshValues]:
        return [FreshValues(self.models, self.weights["b"], seed) for seed in (1, 2)]

    @cached_property
    def experiments(self) -> list[Experiment]:
        return [self.plain.changed(OtherWeights(self.weights), OtherValues(values)) for values in self.values]

    def should_vary(self, regions: Sequence[Region]) -> bool:
        """Whether these regions depend on any data. Those that masks and tables alone go into do not."""
        return any(region.b.output in self._from_data for region in regions)

    @cached_property
    def _from_data(self) -> set[str]:
        graph, random = self.models.graphs["b"], np.random.default_rng(0)
        inputs = {name: graph.capture.tensors[name] for name in graph.capture.inputs.values()}
        drawn = [name for name, array in inputs.items() if not same_values(array, redrawn(array, random))]
        return {value for call in graph.after(drawn) for value in call.outputs}

    def with_masks_inverted(self, start: Region, later: Iterable[int]) -> Experiment | None:
        """For the mask inputs that later regions read. One that `start` reads too may be what makes it differ."""
        capture, regions = self.models.sides["b"].capture, self.models.regions
        masks = {
            name: array
            for name in capture.inputs.values()
            if (array := capture.tensors[name]).any() and not array.all() and np.isin(array, (0, 1)).all()
        }

        def read_by(values: list[str]) -> set[str]:
            return {*values, *(name for call in self.models.graphs["b"].behind(values) for name in call.inputs)}

        if not masks:
            return None
        own = read_by([start.b.output, *(regions[index].b.output for index in start.sources)])
        names = masks.keys() & read_by([regions[index].b.output for index in later]) - own
        inverted = {name: (masks[name] == 0).astype(masks[name].dtype) for name in names}
        values = FreshValues(self.models, {**self.weights["b"], **inverted}, 1)
        return self.experiments[0].changed(OtherValues(values)) if names else None

    @cached_property
    def weights(self) -> dict[SideName, Mapping[str, np.ndarray]]:
        """Other values for the weights that are zero or constant on both sides, as freshly built ones are."""
        a, b = (self.models.sides[side].capture for side in SIDES)
        # A weight that is used twice may be paired crosswise at one use, and rightly at the other.
        crossed = set(() if self.plain.same_weights else differing(self.models.weights, a, b))
        equal = [pair for pair in self.models.weights if pair not in crossed]
        whole = {pair.b.piece.parameter for pair in equal if pair.b.piece.is_whole and pair.a.piece.is_whole}
        unequal = {pair.b.piece.parameter for pair in crossed} - whole
        random, drawn = np.random.default_rng(0), {}
        for pair in equal:
            name = pair.b.piece.parameter
            view = view_of(b.tensors, name)
            if not pair.layout or name in unequal or not is_float(view.dtype):
                continue
            if view.computed(is_constant):
                array = view.read()
                # A buffer of ones that is no statistic may be a mask.
                if b.values[name].requires_grad or pair.b.kind in ("mean", "variance") or not array.flat[0]:
                    drawn[name] = around(array, random, positive=pair.b.kind == "variance")
            elif b.values[name].requires_grad and view.computed(_has_idle_channels):
                array = view.read()
                drawn[name] = np.where(array == 0, around(np.zeros_like(array), random), array)
        pairs = [pair for pair in equal if pair.b.piece.parameter in drawn]
        return {"a": TransferredWeights(pairs, a, replace(b, tensors=drawn)), "b": drawn}


def _has_idle_channels(array: np.ndarray) -> bool:
    """A gain with zeros in it, as pruning leaves one."""
    return array.size in array.shape and not array.all()
