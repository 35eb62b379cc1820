"""Locate a fault by giving A one of B's values, and seeing whether a later value then comes out equal."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.graph import alike
from onnxdiff.core.layout import Layout, natural_layouts, possible_layouts
from onnxdiff.core.operations import COMMUTATIVE, label
from onnxdiff.match.cross_evaluation import CrossEvaluator
from onnxdiff.match.similarity import is_uniform, near
from onnxdiff.match.unmatched import MOST_ATTEMPTS, Unmatched

_MOST_CALLS_IN_AN_ATTEMPT = 24  # more than a written-out attention or normalisation has


def try_values(unmatched: Unmatched) -> bool:
    attempts = (
        (a, b, layout)
        for a, b, aligned in _candidates(unmatched)
        for layout in unmatched.layouts(a, b) + _reshapings(unmatched, a, b, aligned)
    )
    return any(_try(unmatched, *attempt) for attempt in attempts)


def _candidates(unmatched: Unmatched) -> Iterator[tuple[str, str, bool]]:
    """Pairs of operands, nearest to the regions first. One call for another comes before one call for none."""
    aligned = {
        pair
        for a, b in unmatched.aligned[:MOST_ATTEMPTS]
        for pair in zip(unmatched.a.graph.data_inputs(a), unmatched.b.graph.data_inputs(b), strict=False)
    }

    def size_a(value: str) -> int:
        array = unmatched.matching.cross.read(None, value)
        return unmatched.a.graph.size(value) if array is None else array.size

    def distance(pair: tuple[str, str]) -> tuple[float, bool, tuple[str, str]]:
        depths = unmatched.a.depth[pair[0]], unmatched.b.depth[pair[1]]
        return 0.5 if depths == (1, 1) else sum(depths), pair not in aligned, pair

    sizes = {value: size_a(value) for value in unmatched.a.operands()}
    others = [(a, b) for b in unmatched.b.operands() for a, size in sizes.items() if size == unmatched.b.graph.size(b)]
    for pair in sorted({*aligned, *islice(sorted(others, key=distance), MOST_ATTEMPTS)}, key=distance):
        if _keeps_anchors_together(unmatched, *pair) and not _fills_for_data(unmatched, *pair):
            yield *pair, pair in aligned


def _fills_for_data(unmatched: Unmatched, a: str, b: str) -> bool:
    """A selection passes its fill value on as it is, so any result put in its place would seem to be borne out."""
    graph = unmatched.a.graph
    selected = all(label(call.place.op) == "where" and a != call.inputs[0] for call in graph.consumers[a])
    return selected and a in graph.tables and b not in unmatched.b.graph.tables


def _keeps_anchors_together(unmatched: Unmatched, a: str, b: str) -> bool:
    """Whether no anchor would fall before the two values while all of its partners still come after them."""
    matching = unmatched.matching
    before_a = {call.index for call in matching.links.a.subgraph(a).calls}
    before_b = {call.index for call in matching.links.b.subgraph(b).calls}
    after_a = {call.index for call in unmatched.a.calls} - before_a
    after_b = {call.index for call in unmatched.b.calls} - before_b
    return not (
        any(matching.partners_a[index] and matching.partners_a[index] <= after_b for index in before_a)
        or any(matching.partners_b[index] and matching.partners_b[index] <= after_a for index in before_b)
    )


def _reshapings(unmatched: Unmatched, a: str, b: str, aligned: bool) -> list[Layout]:
    """B's value in its own shape, for the operands of aligned calls whose shapes differ."""
    array, shape = unmatched.matching.cross.read(None, a), unmatched.b.graph.shape(b)
    if not aligned or len(unmatched.a.graph.shape(a)) != len(shape) or (array is not None and array.shape == shape):
        return []
    layouts = [Layout.flat(shape)]
    if len(shape) > 2 and not natural_layouts(unmatched.a.graph.shape(a), shape):
        middle = range(1, len(shape) - 1)
        to_last, to_first = (0, *(axis + 1 for axis in middle), 1), (0, len(shape) - 1, *middle)
        layouts += [Layout.transposing(shape, to_last), Layout.transposing(shape, to_first)]
    elif array is not None and near(array, unmatched.b.graph.capture.tensors[b], natural_layouts(array.shape, shape)):
        # The values are right and only lie differently. An axis argument that ignores this is the fault, unless
        # the reader is an anchor, whose weights fix what each axis means.
        return layouts if any(unmatched.matching.partners_a[c.index] for c in unmatched.a.graph.consumers[a]) else []
    return layouts


def _try(unmatched: Unmatched, a: str, b: str, layout: Layout) -> bool:
    matching = unmatched.matching
    other = unmatched.b.graph.capture.tensors[b]
    if other.dtype.kind == "c" and not unmatched.a.graph.capture.values[a].dtype.startswith("complex"):
        return False
    affected, results = unmatched.a.after(a)
    affected = affected[:_MOST_CALLS_IN_AN_ATTEMPT]
    readers = [call for call in affected if a in call.inputs]
    arrays = [matching.cross.read(reader.index, a) for reader in readers]
    if all(x is not None and x.shape == layout.shape and near(x, other, [layout]) for x in arrays):
        return False
    changed = {value for call in affected for value in call.outputs}
    expected = [value for value in unmatched.b.after(b)[1] if value not in matching.links.b.by_value]
    unaffected = [call for call in unmatched.a.calls if call.index < readers[0].index]
    supposed = matching.cross.supposing(a, layout.to_a(other), unaffected)
    for value in results:
        if value not in changed or value in matching.links.a.by_value or (a, b, value) in matching.confirmed:
            continue
        array = supposed.read(None, value)
        if array is None or is_uniform(array):
            continue
        for equal, _ in matching.lookup.equal(array, expected):
            matching.confirmed.add((a, b, value))
            if not (_try_closer(unmatched, supposed, value, equal) or _try_other_operand(unmatched, a, value, equal)):
                matching.force(a, b, layout, matching.links.a.subgraph(value).calls)
            return True
    return False


def _try_closer(unmatched: Unmatched, supposed: CrossEvaluator, a: str, b: str) -> bool:
    """Results can be equal by accident, as a normalisation's are for any scale. Their operands then are not."""
    call_a, call_b = unmatched.a.graph.producer[a], unmatched.b.graph.producer[b]
    if not alike(call_a, call_b) or label(call_a.place.op) in COMMUTATIVE:
        return False
    for x, y in zip(unmatched.a.graph.data_inputs(call_a)[:1], unmatched.b.graph.data_inputs(call_b), strict=False):
        array, other = supposed.read(call_a.index, x), unmatched.b.graph.capture.tensors[y]
        if array is None or array.size != other.size:
            continue
        if not near(_unmasked(array), _unmasked(other), possible_layouts(array.shape, other.shape)):
            return any(_try(unmatched, x, y, layout) for layout in unmatched.layouts(x, y))
    return False


def _try_other_operand(unmatched: Unmatched, replaced: str, result_a: str, result_b: str) -> bool:
    """With `x` put for a residual, `x * w + x` is `x * (1 + w)`. But the sum's own partner in B comes after that."""
    graph_a, graph_b = unmatched.a.graph, unmatched.b.graph
    call, equal = graph_a.producer[result_a], graph_b.producer[result_b]
    if alike(call, equal):
        return False
    partners = (b for a, b in unmatched.aligned if a is call and alike(a, b) and b in graph_b.next_computing(equal))
    operands = ((x, y) for b in partners for x in graph_a.data_inputs(call) for y in b.inputs if y in equal.outputs)
    fresh = ((x, y) for x, y in operands if x != replaced and x not in unmatched.matching.links.a.by_value)
    return any(_try(unmatched, x, y, layout) for x, y in fresh for layout in unmatched.layouts(x, y))


def _unmasked(array: np.ndarray) -> np.ndarray:
    """To a softmax, -1e4 is as good as -inf."""
    return np.maximum(real(array), -1e3)
