"""Let a repeated layer, or a later step of a loop, start from what the search found for an earlier one."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Subgraph
from onnxdiff.match.similarity import SAME, Similarity

_CALLS_AHEAD = 8
_MOST_MISSES = 3
"""The first steps of a decoder are special, so one that finds nothing says little about the next."""


class Search(NamedTuple):
    """Two keys of one search."""

    in_any_layer: Hashable
    at_any_size: Hashable


class _Found(NamedTuple):
    distance: int
    """In calls of B, from where the search started."""
    result: int
    layout: Layout


class Repeats:
    """A search repeats another if it has the same calls of A, and starts before the same calls of B."""

    def __init__(self, b: Graph) -> None:
        self._b = b
        self._found: dict[Hashable, _Found] = {}
        self._fruitless: set[Hashable] = set()
        self._misses: Counter[Hashable] = Counter()

    def key(self, subgraph: Subgraph, start: int) -> Search:
        calls = *subgraph.calls, *self._b.capture.calls[start : start + _CALLS_AHEAD]
        result = subgraph.calls[-1].outputs.index(subgraph.output)
        return Search(
            (result, *((call.place.op, call.place.file, call.place.line, call.fragment) for call in calls)),
            (result, *((call.place, call.fragment and call.fragment.op_types) for call in calls)),
        )

    def is_fruitless(self, key: Search) -> bool:
        return key.in_any_layer in self._fruitless or self._misses[key.at_any_size] >= _MOST_MISSES

    def forget_misses(self) -> None:
        """For a fault, which may be why they found nothing."""
        self._fruitless.clear()
        self._misses.clear()

    def add(self, key: Search, start: int, found: tuple[str, Similarity] | None) -> None:
        if found is None:
            self._fruitless.add(key.in_any_layer)
            self._misses[key.at_any_size] += 1
            return
        del self._misses[key.at_any_size]
        value, similarity = found
        if similarity.distance <= SAME and not similarity.rivals:
            call = self._b.producer[value]
            self._found[key.in_any_layer] = _Found(call.index - start, call.outputs.index(value), similarity.layout)

    def expected(self, key: Search, start: int) -> tuple[str, Layout] | None:
        """The value of B at the same place in this repeat. The caller must see that it is equal."""
        calls, found = self._b.capture.calls, self._found.get(key.in_any_layer)
        if found is None or not 0 <= start + found.distance < len(calls):
            return None
        call = calls[start + found.distance]
        values = [x for x in call.outputs[found.result :][:1] if x in self._b.used_outputs(call)]
        return (values[0], found.layout) if values else None
