"""Let a repeated layer start from what the search found for an earlier one."""

from collections.abc import Hashable
from typing import NamedTuple

from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Subgraph

_CALLS_AHEAD = 8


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
        self.fruitless: set[Hashable] = set()
        """The searches that found nothing. Clear it at a fault, which may be why."""

    def key(self, subgraph: Subgraph, start: int) -> Hashable:
        calls = *subgraph.calls, *self._b.capture.calls[start : start + _CALLS_AHEAD]
        result = subgraph.calls[-1].outputs.index(subgraph.output)
        return result, *((call.place.op, call.place.file, call.place.line, call.fragment) for call in calls)

    def add(self, key: Hashable, start: int, value: str, layout: Layout) -> None:
        call = self._b.producer[value]
        self._found[key] = _Found(call.index - start, call.outputs.index(value), layout)

    def expected(self, key: Hashable, start: int) -> tuple[str, Layout] | None:
        """The value of B at the same place in this repeat. The caller must see that it is equal."""
        calls, found = self._b.capture.calls, self._found.get(key)
        if found is None or not 0 <= start + found.distance < len(calls):
            return None
        call = calls[start + found.distance]
        values = [x for x in call.outputs[found.result :][:1] if x in self._b.used_outputs(call)]
        return (values[0], found.layout) if values else None
