"""Pick the matching up again behind a fault.

The open calls of both sides are aligned by operation. Then the first of these steps that applies makes one region:

1. Two aligned calls get equal operands, and what follows them is aligned too: they are the fault.
2. Giving A one of B's values makes a later value equal: the fault is whatever leads to those two values.
3. Nothing can be confirmed: two anchors end a region all the same, so that it cannot grow without limit.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnxdiff.capture.records import Call
from onnxdiff.match.alignment import align
from onnxdiff.match.graph import Graph, alike
from onnxdiff.match.layout import Layout, natural_layouts, possible_layouts
from onnxdiff.match.likeness import is_uniform, near, nearest, real
from onnxdiff.match.links import Frontier
from onnxdiff.match.shadow import Shadow
from onnxdiff.match.state import Matching
from onnxdiff.vocabulary.operations import COMMUTATIVE, family, label

_MOST_TRIALS = 40
_MOST_CALLS_IN_A_TRIAL = 24  # more than a written-out attention or normalisation has
_MOST_LAYOUTS = 6
_MOST_OPERANDS = 64
_RELATED = 0.4  # a distance below this is no accident, so it tells the layout even of values that differ
_ACTIVATION_NODES = {"Relu", "Clip", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Erf", "Softmax"}


@dataclass(frozen=True)
class _Open:
    """One side's calls between its regions and the place that the repair must reach."""

    graph: Graph
    calls: list[Call]
    computing: list[Call]
    """In structural order."""
    depth: dict[str, int]
    """For each operand, the most computing calls between it and a region."""

    @staticmethod
    def behind(frontier: Frontier, values: Sequence[str], rank: Mapping[int, int]) -> "_Open":
        graph = frontier.graph
        calls, _ = frontier.open_calls((None, value) for value in values)
        depth: dict[str, int] = {}
        for call in calls:
            reach = max((depth.setdefault(value, 0) for value in call.inputs), default=0) + graph.computes(call)
            depth.update({value: reach for value in call.outputs if value not in frontier.by_value})
        return _Open(graph, calls, sorted(filter(graph.computes, calls), key=lambda call: rank[call.index]), depth)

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


class Repair:
    def __init__(self, matching: Matching, goal_a: Sequence[str], goal_b: Sequence[str]) -> None:
        self._matching = matching
        self._a = _Open.behind(matching.links.a, goal_a, matching.pairing.rank_a)
        self._b = _Open.behind(matching.links.b, goal_b, matching.pairing.rank_b)
        self._goals = {*goal_a}, {*goal_b}
        pairs = align(len(self._a.computing), len(self._b.computing), self._scores)
        self._aligned = [(self._a.computing[row], self._b.computing[column]) for row, column in pairs]

    def step(self) -> bool:
        """Make one region, if any can be made."""
        return self._join_twins() or self._try_values() or self._join_anchors()

    def _are_anchors(self, a: Call, b: Call) -> bool:
        return b.index in self._matching.partners_a[a.index]

    def _scores(self, row: int, columns: slice) -> np.ndarray:
        a = self._a.computing[row]

        def score(b: Call) -> float:
            same_size = self._a.graph.size(a.outputs[0]) == self._b.graph.size(b.outputs[0])
            if self._are_anchors(a, b):
                # Of several calls that stand for one, the last gives its result.
                return 10 + same_size + (a.index + b.index) * 1e-6
            if self._matching.partners_a[a.index] or self._matching.partners_b[b.index]:
                return 0
            if alike(a, b):
                return 2 + same_size
            return 1 if family(a.place.op) and family(a.place.op) == family(b.place.op) else 0

        return np.array([score(b) for b in self._b.computing[columns]], dtype=float)

    def _join_twins(self) -> bool:
        # A mask that the sides spell differently hangs on the oldest region, the input. Leave it until last.
        def newest_source(pair: tuple[Call, Call]) -> int:
            _, feeds = self._matching.links.a.open_calls((pair[0].index, value) for value in pair[0].inputs)
            return max(feeds.values(), default=-1)

        twins = [
            (a, b) for a, b in self._aligned[:_MOST_TRIALS] if self._ends_alike(a, b) and self._same_operands(a, b)
        ]
        return any(self._join(a, b) for a, b in sorted(twins, key=newest_source, reverse=True))

    def _ends_alike(self, a: Call, b: Call) -> bool:
        """Whether the two results play the same part. If one call goes a step further than the other, they do not."""
        if self._goals[0].intersection(a.outputs) or self._goals[1].intersection(b.outputs):
            return False
        if self._are_anchors(a, b) and alike(a, b) and _activations(a) == _activations(b):
            return True
        next_a = {call.index for call in self._a.graph.next_computing(a)}
        next_b = {call.index for call in self._b.graph.next_computing(b)}
        aligned = [(x, y) for x, y in self._aligned if x.index in next_a and y.index in next_b]
        open_a, open_b = ({call.index for call in side.computing} for side in (self._a, self._b))
        return len(aligned) == len(next_a & open_a) == len(next_b & open_b) > 0

    def _same_operands(self, a: Call, b: Call) -> bool:
        operands_a, operands_b = self._a.graph.data_inputs(a), self._b.graph.data_inputs(b)
        orders = [operands_b, operands_b[::-1]] if label(a.place.op) in COMMUTATIVE else [operands_b]
        return bool(operands_a) == bool(operands_b) and any(
            all(self._operand_layout(a, x, y) for x, y in zip(operands_a, order, strict=False)) for order in orders
        )

    def _operand_layout(self, reader: Call, a: str, b: str) -> Layout | None:
        array, other = self._matching.shadow.read(reader.index, a), self._b.graph.capture.tensors[b]
        likeness = None if array is None else near(array, other, natural_layouts(array.shape, other.shape))
        return likeness.layout if likeness else None

    def _join(self, a: Call, b: Call, *, reshaping: bool = True) -> bool:
        links = self._matching.links
        joined = False
        operands = zip(self._a.graph.data_inputs(a), self._b.graph.data_inputs(b), strict=False)
        inherited = next((self._operand_layout(a, x, y) for x, y in operands), None)
        for value_a, value_b in zip(a.outputs, b.outputs, strict=False):
            used = value_a in self._a.graph.used_outputs(a) and value_b in self._b.graph.used_outputs(b)
            if not used or value_a in links.a.by_value or value_b in links.b.by_value:
                continue
            layouts = self._layouts(value_a, value_b, inherited)
            if layouts or (reshaping and not self._is_packed(a, b)):
                shape = self._b.graph.shape(value_b)
                self._matching.force(value_a, value_b, layouts[0] if layouts else _carried(inherited, shape))
                joined = True
        return joined

    def _is_packed(self, a: Call, b: Call) -> bool:
        return len(self._matching.partners_a[a.index]) > 1 or len(self._matching.partners_b[b.index]) > 1

    def _layouts(self, a: str, b: str, inherited: Layout | None = None) -> list[Layout]:
        """Likely layouts for two values that differ, the likeliest first."""
        array, other = self._matching.shadow.read(None, a), self._b.graph.capture.tensors[b]
        shape = self._a.graph.shape(a) if array is None else array.shape
        layouts = natural_layouts(shape, other.shape)[:_MOST_LAYOUTS]
        if inherited and not inherited.keeps_order and _carried(inherited, other.shape).shape == shape:
            layouts.insert(0, _carried(inherited, other.shape))
        if layouts and array is not None:
            best = nearest(array, other, possible_layouts(shape, other.shape))
            if best and best.distance < _RELATED and best.layout in layouts[1:]:
                layouts.insert(0, best.layout)
        return list(dict.fromkeys(layouts))

    def _try_values(self) -> bool:
        trials = (
            (a, b, layout)
            for a, b, aligned in self._candidates()
            for layout in self._layouts(a, b) + self._reshapings(a, b, aligned)
        )
        return any(self._try(*trial) for trial in trials)

    def _candidates(self) -> Iterator[tuple[str, str, bool]]:
        """Pairs of operands, nearest to the regions first. One call for another comes before one call for none."""
        aligned = {
            pair
            for a, b in self._aligned[:_MOST_TRIALS]
            for pair in zip(self._a.graph.data_inputs(a), self._b.graph.data_inputs(b), strict=False)
        }

        def size_a(value: str) -> int:
            array = self._matching.shadow.read(None, value)
            return self._a.graph.size(value) if array is None else array.size

        def distance(pair: tuple[str, str]) -> tuple[float, bool, tuple[str, str]]:
            depths = self._a.depth[pair[0]], self._b.depth[pair[1]]
            return 0.5 if depths == (1, 1) else sum(depths), pair not in aligned, pair

        sizes = {value: size_a(value) for value in self._a.operands()}
        others = [(a, b) for b in self._b.operands() for a, size in sizes.items() if size == self._b.graph.size(b)]
        for pair in sorted({*aligned, *islice(sorted(others, key=distance), _MOST_TRIALS)}, key=distance):
            if self._keeps_anchors_together(*pair):
                yield *pair, pair in aligned

    def _keeps_anchors_together(self, a: str, b: str) -> bool:
        """Whether no anchor would fall before the two values while all of its partners still come after them."""
        matching = self._matching
        before_a = {call.index for call in matching.links.a.cone(a).calls}
        before_b = {call.index for call in matching.links.b.cone(b).calls}
        after_a = {call.index for call in self._a.calls} - before_a
        after_b = {call.index for call in self._b.calls} - before_b
        return not (
            any(matching.partners_a[index] and matching.partners_a[index] <= after_b for index in before_a)
            or any(matching.partners_b[index] and matching.partners_b[index] <= after_a for index in before_b)
        )

    def _reshapings(self, a: str, b: str, aligned: bool) -> list[Layout]:
        """B's value in its own shape, for the operands of aligned calls whose shapes differ."""
        array, shape = self._matching.shadow.read(None, a), self._b.graph.shape(b)
        if not aligned or len(self._a.graph.shape(a)) != len(shape) or (array is not None and array.shape == shape):
            return []
        layouts = [Layout.flat(shape)]
        if len(shape) > 2 and not natural_layouts(self._a.graph.shape(a), shape):
            middle = range(1, len(shape) - 1)
            to_last, to_first = (0, *(axis + 1 for axis in middle), 1), (0, len(shape) - 1, *middle)
            layouts += [Layout.transposing(shape, to_last), Layout.transposing(shape, to_first)]
        elif array is not None and near(array, self._b.graph.capture.tensors[b], natural_layouts(array.shape, shape)):
            # The values are right and only lie differently. An axis argument that ignores this is the fault, unless
            # the reader is an anchor, whose weights fix what each axis means.
            return layouts if any(self._matching.partners_a[c.index] for c in self._a.graph.consumers[a]) else []
        return layouts

    def _try(self, a: str, b: str, layout: Layout) -> bool:
        matching = self._matching
        other = self._b.graph.capture.tensors[b]
        affected, results = self._a.after(a)
        affected = affected[:_MOST_CALLS_IN_A_TRIAL]
        readers = [call for call in affected if a in call.inputs]
        arrays = [matching.shadow.read(reader.index, a) for reader in readers]
        if all(x is not None and x.shape == layout.shape and near(x, other, [layout]) for x in arrays):
            return False
        changed = {value for call in affected for value in call.outputs}
        expected = [value for value in self._b.after(b)[1] if value not in matching.links.b.by_value]
        unaffected = [call for call in self._a.calls if call.index < readers[0].index]
        supposed = matching.shadow.supposing(a, layout.to_a(other), unaffected)
        for value in results:
            if value not in changed or value in matching.links.a.by_value or (a, b, value) in matching.confirmed:
                continue
            array = supposed.read(None, value)
            if array is None or is_uniform(array):
                continue
            for equal, _ in matching.lookup.equal(array, expected):
                matching.confirmed.add((a, b, value))
                if not self._try_closer(supposed, value, equal):
                    matching.force(a, b, layout, matching.links.a.cone(value).calls)
                return True
        return False

    def _try_closer(self, supposed: Shadow, a: str, b: str) -> bool:
        """Results can be equal by accident, as a normalisation's are for any scale. Their operands then are not."""
        call_a, call_b = self._a.graph.producer[a], self._b.graph.producer[b]
        if not alike(call_a, call_b) or label(call_a.place.op) in COMMUTATIVE:
            return False
        for x, y in zip(self._a.graph.data_inputs(call_a)[:1], self._b.graph.data_inputs(call_b), strict=False):
            array, other = supposed.read(call_a.index, x), self._b.graph.capture.tensors[y]
            if array is None or array.size != other.size:
                continue
            if not near(_unmasked(array), _unmasked(other), possible_layouts(array.shape, other.shape)):
                return any(self._try(x, y, layout) for layout in self._layouts(x, y))
        return False

    def _join_anchors(self) -> bool:
        anchors = [
            (a, b)
            for a, b in self._aligned
            if self._are_anchors(a, b)
            if not self._goals[0].intersection(a.outputs) and not self._goals[1].intersection(b.outputs)
        ]
        return any(self._join(a, b, reshaping=alike(a, b)) for a, b in anchors)


def _unmasked(array: np.ndarray) -> np.ndarray:
    """To a softmax, -1e4 is as good as -inf."""
    return np.maximum(real(array), -1e3)


def _activations(call: Call) -> set[str]:
    return _ACTIVATION_NODES.intersection(call.fragment.op_types) if call.fragment else set()


def _carried(layout: Layout | None, shape: tuple[int, ...]) -> Layout:
    """An operand's order of axes, applied to a result of this shape."""
    if layout is None or layout.keeps_order:
        return Layout.flat(shape)
    if len(layout.axes) == len(shape):
        return Layout.transposing(shape, layout.axes)
    if len(layout.axes) == len(shape) - 1 and shape[0] == 1:
        return Layout.transposing(shape, (0, *(axis + 1 for axis in layout.axes)))
    return Layout.flat(shape)
