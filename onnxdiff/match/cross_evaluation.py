"""Run A's calls on B's values and weights, so that neither a fault nor drift upstream hides a pair."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.program import Instruction, Program
from onnxdiff.core.views import read, unread
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.region_builder import RegionBuilder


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
        self._results: dict[str, np.ndarray | None] = dict(self._forced)

    def supposing(self, value: str, array: np.ndarray, unaffected: Sequence[Call]) -> "CrossEvaluator":
        """The same, but with one value replaced."""
        other = CrossEvaluator(self._links, self._a, self._weights, {value: array})
        other._results |= {v: self._results[v] for c in unaffected for v in c.outputs if v in self._results} | {
            value: array
        }
        return other

    def read(self, reader: int | None, value: str) -> np.ndarray | None:
        """None where a call on the way cannot be run on what it would get."""
        calls, feeds = self._links.a.open_calls([(reader, value)], known=self._results)
        feeds = {edge: source for edge, source in feeds.items() if edge[1] not in self._forced}
        results = [name for call in calls for name in call.outputs if name not in self._forced]
        program = Program.of(
            calls, [feeds.get((reader, value), value), *results], {e: s for e, s in feeds.items() if e[0] is not None}
        )
        wanted, *others = program.run(self._step, self._leaf)
        self._results.update(zip(results, others, strict=True))
        return None if wanted is None else read(wanted)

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

    def _leaf(self, key: str | int) -> Any:
        if isinstance(key, int):
            region = self._links.regions[key]
            return region.layout.to_a(self._links.b.graph.capture.tensors[region.b.output])
        if key in self._results:
            return self._results[key]
        return unread(self._weights if key in self._weights else self._a.capture.tensors, key)

    def _step(self, each: Instruction, operands: list[Any]) -> Sequence[np.ndarray | None]:
        inputs = [array for array in operands if array is not None]
        if len(inputs) == len(operands):
            with suppress(NotEvaluable):
                results = zip(each.call.outputs, self._a.plain(each, inputs), strict=True)
                return [self._forced.get(name, array) for name, array in results]
        return [self._forced.get(name) for name in each.call.outputs]
