"""Give A one of B's values on trial. If a later value then comes out equal, the fault is what leads to those two."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from onnxdiff.match.graph import alike
from onnxdiff.match.layout import Layout, natural_layouts, possible_layouts
from onnxdiff.match.likeness import is_uniform, near, real
from onnxdiff.match.shadow import Shadow
from onnxdiff.match.stretch import MOST_TRIALS, Stretch
from onnxdiff.vocabulary.operations import COMMUTATIVE, label

_MOST_CALLS_IN_A_TRIAL = 24  # more than a written-out attention or normalisation has


def try_values(stretch: Stretch) -> bool:
    trials = (
        (a, b, layout)
        for a, b, aligned in _candidates(stretch)
        for layout in stretch.layouts(a, b) + _reshapings(stretch, a, b, aligned)
    )
    return any(_try(stretch, *trial) for trial in trials)


def _candidates(stretch: Stretch) -> Iterator[tuple[str, str, bool]]:
    """Pairs of operands, nearest to the regions first. One call for another comes before one call for none."""
    aligned = {
        pair
        for a, b in stretch.aligned[:MOST_TRIALS]
        for pair in zip(stretch.a.graph.data_inputs(a), stretch.b.graph.data_inputs(b), strict=False)
    }

    def size_a(value: str) -> int:
        array = stretch.matching.shadow.read(None, value)
        return stretch.a.graph.size(value) if array is None else array.size

    def distance(pair: tuple[str, str]) -> tuple[float, bool, tuple[str, str]]:
        depths = stretch.a.depth[pair[0]], stretch.b.depth[pair[1]]
        return 0.5 if depths == (1, 1) else sum(depths), pair not in aligned, pair

    sizes = {value: size_a(value) for value in stretch.a.operands()}
    others = [(a, b) for b in stretch.b.operands() for a, size in sizes.items() if size == stretch.b.graph.size(b)]
    for pair in sorted({*aligned, *islice(sorted(others, key=distance), MOST_TRIALS)}, key=distance):
        if _keeps_anchors_together(stretch, *pair):
            yield *pair, pair in aligned


def _keeps_anchors_together(stretch: Stretch, a: str, b: str) -> bool:
    """Whether no anchor would fall before the two values while all of its partners still come after them."""
    matching = stretch.matching
    before_a = {call.index for call in matching.links.a.cone(a).calls}
    before_b = {call.index for call in matching.links.b.cone(b).calls}
    after_a = {call.index for call in stretch.a.calls} - before_a
    after_b = {call.index for call in stretch.b.calls} - before_b
    return not (
        any(matching.partners_a[index] and matching.partners_a[index] <= after_b for index in before_a)
        or any(matching.partners_b[index] and matching.partners_b[index] <= after_a for index in before_b)
    )


def _reshapings(stretch: Stretch, a: str, b: str, aligned: bool) -> list[Layout]:
    """B's value in its own shape, for the operands of aligned calls whose shapes differ."""
    array, shape = stretch.matching.shadow.read(None, a), stretch.b.graph.shape(b)
    if not aligned or len(stretch.a.graph.shape(a)) != len(shape) or (array is not None and array.shape == shape):
        return []
    layouts = [Layout.flat(shape)]
    if len(shape) > 2 and not natural_layouts(stretch.a.graph.shape(a), shape):
        middle = range(1, len(shape) - 1)
        to_last, to_first = (0, *(axis + 1 for axis in middle), 1), (0, len(shape) - 1, *middle)
        layouts += [Layout.transposing(shape, to_last), Layout.transposing(shape, to_first)]
    elif array is not None and near(array, stretch.b.graph.capture.tensors[b], natural_layouts(array.shape, shape)):
        # The values are right and only lie differently. An axis argument that ignores this is the fault, unless
        # the reader is an anchor, whose weights fix what each axis means.
        return layouts if any(stretch.matching.partners_a[c.index] for c in stretch.a.graph.consumers[a]) else []
    return layouts


def _try(stretch: Stretch, a: str, b: str, layout: Layout) -> bool:
    matching = stretch.matching
    other = stretch.b.graph.capture.tensors[b]
    affected, results = stretch.a.after(a)
    affected = affected[:_MOST_CALLS_IN_A_TRIAL]
    readers = [call for call in affected if a in call.inputs]
    arrays = [matching.shadow.read(reader.index, a) for reader in readers]
    if all(x is not None and x.shape == layout.shape and near(x, other, [layout]) for x in arrays):
        return False
    changed = {value for call in affected for value in call.outputs}
    expected = [value for value in stretch.b.after(b)[1] if value not in matching.links.b.by_value]
    unaffected = [call for call in stretch.a.calls if call.index < readers[0].index]
    supposed = matching.shadow.supposing(a, layout.to_a(other), unaffected)
    for value in results:
        if value not in changed or value in matching.links.a.by_value or (a, b, value) in matching.confirmed:
            continue
        array = supposed.read(None, value)
        if array is None or is_uniform(array):
            continue
        for equal, _ in matching.lookup.equal(array, expected):
            matching.confirmed.add((a, b, value))
            if not _try_closer(stretch, supposed, value, equal):
                matching.force(a, b, layout, matching.links.a.cone(value).calls)
            return True
    return False


def _try_closer(stretch: Stretch, supposed: Shadow, a: str, b: str) -> bool:
    """Results can be equal by accident, as a normalisation's are for any scale. Their operands then are not."""
    call_a, call_b = stretch.a.graph.producer[a], stretch.b.graph.producer[b]
    if not alike(call_a, call_b) or label(call_a.place.op) in COMMUTATIVE:
        return False
    for x, y in zip(stretch.a.graph.data_inputs(call_a)[:1], stretch.b.graph.data_inputs(call_b), strict=False):
        array, other = supposed.read(call_a.index, x), stretch.b.graph.capture.tensors[y]
        if array is None or array.size != other.size:
            continue
        if not near(_unmasked(array), _unmasked(other), possible_layouts(array.shape, other.shape)):
            return any(_try(stretch, x, y, layout) for layout in stretch.layouts(x, y))
    return False


def _unmasked(array: np.ndarray) -> np.ndarray:
    """To a softmax, -1e4 is as good as -inf."""
    return np.maximum(real(array), -1e3)
