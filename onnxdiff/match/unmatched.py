"""The calls of both sides that no region holds yet, up to some goal, aligned by operation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, alike
from onnxdiff.core.layout import Layout, natural_layouts, possible_layouts
from onnxdiff.core.operations import family
from onnxdiff.match.alignment import align
from onnxdiff.match.orientation import is_used_transposed
from onnxdiff.match.region_builder import Frontier
from onnxdiff.match.similarity import nearest
from onnxdiff.match.state import Matching

MOST_ATTEMPTS = 40
_MOST_LAYOUTS = 6
_MOST_OPERANDS = 64
_RELATED = 0.4  # a distance below this is no accident, so it tells the layout even of values that differ


@dataclass(frozen=True)
class UnmatchedSide:
    """One side's calls between its regions and the place that the repair must reach."""

    graph: Graph
    calls: list[Call]
    computing: list[Call]
    """In structural order."""
    depth: dict[str, int]
    """For each operand, the most computing calls between it and a region."""

    @staticmethod
    def behind(frontier: Frontier, values: Sequence[str], rank: Mapping[int, int]) -> "UnmatchedSide":
        graph = frontier.graph
        calls, _ = frontier.open_calls((None, value) for value in values)
        depth: dict[str, int] = {}
        for call in calls:
            reach = max((depth.setdefault(value, 0) for value in call.inputs), default=0) + graph.computes(call)
            depth.update({value: reach for value in call.outputs if value not in frontier.by_value})
        return UnmatchedSide(
            graph, calls, sorted(filter(graph.computes, calls), key=lambda call: rank[call.index]), depth
        )

    def operands(self) -> list[str]:
        values = dict.fromkeys(value for call in self.computing for value in self.graph.data_inputs(call))
        return sorted(values, key=self.depth.__getitem__)[:_MOST_OPERANDS]

    def after(self, value: str) -> tuple[list[Call], list[str]]:
        """The calls that depend on a value, and those of their results that are computed from it, not just moved."""
        computed = {value: False}
        calls = []
        for call in self.calls:
            if reached := [computed[name] for name in call.inputs if name in computed]:
                calls.append(call)
                computed.update(dict.fromkeys(call.outputs, any(reached) or self.graph.computes(call)))
        return calls, [name for name, is_computed in computed.items() if is_computed]


class Unmatched:
    def __init__(self, matching: Matching, goal_a: Sequence[str], goal_b: Sequence[str]) -> None:
        self.matching = matching
        self.a = UnmatchedSide.behind(matching.links.a, goal_a, matching.pairing.rank_a)
        self.b = UnmatchedSide.behind(matching.links.b, goal_b, matching.pairing.rank_b)
        self._goals = {*goal_a}, {*goal_b}
        pairs = align(len(self.a.computing), len(self.b.computing), self._scores)
        self.aligned = [(self.a.computing[row], self.b.computing[column]) for row, column in pairs]

    def is_goal(self, a: Call, b: Call) -> bool:
        """What follows a goal is out of sight, so no region may end there yet."""
        return bool(self._goals[0].intersection(a.outputs) or self._goals[1].intersection(b.outputs))

    def are_anchors(self, a: Call, b: Call) -> bool:
        return b.index in self.matching.partners_a[a.index]

    def _scores(self, row: int, columns: slice) -> np.ndarray:
        a = self.a.computing[row]

        def score(b: Call) -> float:
            same_size = self.a.graph.size(a.outputs[0]) == self.b.graph.size(b.outputs[0])
            if self.are_anchors(a, b):
                # Of several calls that stand for one, the last gives its result.
                return 10 + same_size + (a.index + b.index) * 1e-6
            if self.matching.partners_a[a.index] or self.matching.partners_b[b.index]:
                return 0
            if alike(a, b):
                return 2 + same_size
            return 1 if family(a.place.op) and family(a.place.op) == family(b.place.op) else 0

        return np.array([score(b) for b in self.b.computing[columns]], dtype=float)

    def layouts(self, a: str, b: str, inherited: Layout | None = None) -> list[Layout]:
        """Likely layouts for two values that differ, the likeliest first."""
        array, other = self.matching.cross.read(None, a), self.b.graph.capture.tensors[b]
        shape = self.a.graph.shape(a) if array is None else array.shape
        layouts = natural_layouts(shape, other.shape)[:_MOST_LAYOUTS]
        if inherited and not inherited.keeps_order and carried(inherited, other.shape).shape == shape:
            layouts.insert(0, carried(inherited, other.shape))
        if {is_used_transposed(self.a.graph, a), is_used_transposed(self.b.graph, b)} == {True, False} and layouts:
            layouts.insert(0, Layout.transposing(other.shape, (1, 0)))
        if layouts and array is not None:
            best = nearest(array, other, possible_layouts(shape, other.shape))
            if best and best.distance < _RELATED and best.layout in layouts[1:]:
                layouts.insert(0, best.layout)
        return list(dict.fromkeys(layouts))


def carried(layout: Layout | None, shape: tuple[int, ...]) -> Layout:
    """An operand's order of axes, applied to a result of this shape."""
    if layout is None or layout.keeps_order:
        return Layout.flat(shape)
    if len(layout.axes) == len(shape):
        return Layout.transposing(shape, layout.axes)
    if len(layout.axes) == len(shape) - 1 and shape[0] == 1:
        return Layout.transposing(shape, (0, *(axis + 1 for axis in layout.axes)))
    return Layout.flat(shape)
