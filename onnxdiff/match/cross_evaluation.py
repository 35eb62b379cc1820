"""A's calls run on B's values and weights, so that neither a fault nor drift upstream hides a pair."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Edge
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.region_builder import RegionBuilder
from onnxdiff.match.running import run_call


class CrossEvaluator:
    def __init__(
        self,
        links: RegionBuilder,
        a: Evaluator,
        weights: Mapping[str, np.ndarray],
        forced: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._links, self._a, self._weights = links, a, weights
        self._forced = forced or {}
        self._results: dict[str, np.ndarray | None] = {}

    def supposing(self, value: str, array: np.ndarray, unaffected: Sequence[Call]) -> "CrossEvaluator":
        """The same, but with one value replaced."""
        other = CrossEvaluator(self._links, self._a, self._weights, {value: array})
        other._results = {v: self._results[v] for call in unaffected for v in call.outputs if v in self._results}
        return other

    def read(self, reader: int | None, value: str) -> np.ndarray | None:
        """None where a call on the way cannot be run on what it would get."""
        waiting = [(reader, value)]
        while waiting:
            if self._is_known(waiting[-1]):
                waiting.pop()
                continue
            call = self._links.a.graph.producer[waiting[-1][1]]
            if missing := [(call.index, name) for name in call.inputs if not self._is_known((call.index, name))]:
                waiting.extend(missing)
            else:
                self._results.update(zip(call.outputs, self._run(call), strict=True))
        return self._known((reader, value))

    def forget(self, calls: Sequence[Call] | None = None) -> None:
        """Drop all results, or the intermediate ones of these calls."""
        if calls is None:
            self._results.clear()
            return
        inside = {call.index for call in calls}
        for value in (value for call in calls for value in call.outputs):
            readers = self._links.a.graph.consumers[value]
            if value in self._links.a.by_value or all(reader.index in inside for reader in readers):
                self._results.pop(value, None)

    def _is_known(self, edge: Edge) -> bool:
        value = edge[1]
        return (
            value in self._forced
            or value in self._results
            or value not in self._links.a.graph.producer
            or self._links.a.region_at(*edge) is not None
        )

    def _known(self, edge: Edge) -> np.ndarray | None:
        value = edge[1]
        if value in self._forced:
            return self._forced[value]
        if (index := self._links.a.region_at(*edge)) is not None:
            region = self._links.regions[index]
            return region.layout.to_a(self._links.b.graph.capture.tensors[region.b.output])
        if value in self._results:
            return self._results[value]
        return self._weights[value] if value in self._weights else self._a.capture.tensors[value]

    def _run(self, call: Call) -> Sequence[np.ndarray | None]:
        known = [self._known((call.index, name)) for name in call.inputs]
        inputs = [array for array in known if array is not None]
        if len(inputs) == len(known):
            with suppress(NotEvaluable):
                return run_call(self._a, call, inputs)
        return [None] * len(call.outputs)
