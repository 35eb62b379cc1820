"""Find the value of B that an array equals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import possible_layouts
from onnxdiff.match.similarity import Similarity, magnitude, near

_MAGNITUDE_SLACK = 0.05


class Lookup:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for call in graph.calls:
            for value in graph.used_outputs(call):
                if value not in graph.parameter_views:
                    self._by_size[graph.size(value)].append(value)
        self._magnitude = cache(lambda value: magnitude(graph.capture.tensors[value]))
        self._table = cache(self._tabulate)

    def around(self, array: np.ndarray, position: int) -> Iterator[str]:
        """Values of the array's size and magnitude: those made at this call index or later, then the earlier ones."""
        values = self._by_size[array.size]
        magnitudes, positions = self._table(array.size)
        fitting = np.flatnonzero(_similar(magnitudes, magnitude(array)))
        split = int(np.searchsorted(positions[fitting], position))
        for index in np.concatenate([fitting[split:], fitting[:split][::-1]]):
            yield values[index]

    def equal(self, array: np.ndarray, values: Iterable[str]) -> Iterator[tuple[str, Similarity]]:
        size = magnitude(array)
        for value in values:
            if self._graph.size(value) == array.size and _similar(self._magnitude(value), size):
                other = self._graph.capture.tensors[value]
                if similarity := near(array, other, possible_layouts(array.shape, other.shape)):
                    yield value, similarity

    def _tabulate(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        values = self._by_size[size]
        return np.array([*map(self._magnitude, values)]), np.array([self._graph.producer[v].index for v in values])


def _similar(magnitudes: np.ndarray | float, size: float) -> np.ndarray:
    return np.abs(magnitudes - size) <= _MAGNITUDE_SLACK * size
