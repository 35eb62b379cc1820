"""GridSample, RoiAlign and DeformConv read a map between its elements. Coordinates are also tried to each side."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod

import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules import products, windows
from onnxdiff.reference.rules.step import NoRule, Rule, Step

Taps = Callable[[np.ndarray, int], list[tuple[np.ndarray, np.ndarray]]]
"""From coordinates along an axis of this size to indices and their weights. An index outside the map reads zero."""


def _linear(at: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    low = np.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def _cubic(at: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    indices = [np.floor(at) + offset for offset in range(-1, 3)]
    return [
        (index, np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2))
        for index, d in ((index, np.abs(index - at)) for index in indices)
    ]


def _read(x: np.ndarray, points: Sequence[np.ndarray], taps: Taps, weigh: Callable[..., np.ndarray]) -> np.ndarray:
    """From a map (batch, channel, *sizes) and each axis's coordinates (batch, point) to (batch, channel, point)."""
    sizes, flat = x.shape[2:], x.reshape(*x.shape[:2], -1)
    total = np.zeros((*x.shape[:2], points[0].shape[1]))
    for corner in product(*map(taps, points, sizes)):
        inside = np.all([(index >= 0) & (index < n) for (index, _), n in zip(corner, sizes, strict=True)], 0)
        position = np.ravel_multi_index([(index * inside).astype(np.int64) for index, _ in corner], sizes)
        weight = weigh(np.prod([each for _, each in corner], 0)) * inside
        total += np.take_along_axis(flat, position[:, None], 2) * weight[:, None]
    return total


def _sample(step: Step, x: Bounded, points: Sequence[Bounded], taps: Taps) -> Bounded:
    finite = all(np.isfinite(each.value).all() and np.isfinite(each.radius).all() for each in (x, *points))
    # Further than half an element, the two ends say nothing of what lies between them.
    if not (finite and is_float(x.value.dtype)) or any((each.radius > 0.5).any() for each in points):
        raise NoRule
    at = [each.value for each in points]
    y = _read(x.value, at, taps, np.positive)
    error = np.zeros(y.shape) if x.error is None else _read(x.error, at, taps, np.abs)
    for axis, each in enumerate(points):
        moved = ([*at[:axis], each.value + sign * each.radius, *at[axis + 1 :]] for sign in (-1, 1))
        error += np.maximum(*(gap(_read(x.value, other, taps, np.positive), y) for other in moved))
    # The weights are differences of numbers near 1, so a small weight is no more accurate than a large one.
    size = _read(np.abs(x.value), at, taps, np.ones_like)
    return step.arithmetic.result(y, step.arithmetic.units(tolerances.DOT) * size, error)


def _coordinate(step: Step, value: np.ndarray, size: np.ndarray, incoming: np.ndarray) -> Bounded:
    """`size` is that of the terms that a kernel adds up to it."""
    return Bounded(value, np.broadcast_to(incoming + step.arithmetic.units(tolerances.ARGUMENT) * size, value.shape))


def _grid_sample(step: Step) -> Bounded:
    (x, grid), given = step.operands, step.attributes
    mode, padding = given.get("mode", "linear").removeprefix("bi"), given.get("padding_mode", "zeros")
    aligned = given.get("align_corners", 0)
    if (mode, padding) == ("cubic", "border"):  # ONNX and torch define it differently outside the map.
        raise NoRule

    def padded(index: np.ndarray, n: int) -> np.ndarray:
        if padding != "reflection":
            return index.clip(0, n - 1) if padding == "border" else index
        period = max(2 * (n - aligned), 1)
        return np.minimum(index % period, period - (not aligned) - index % period)

    def taps(at: np.ndarray, n: int) -> list[tuple[np.ndarray, np.ndarray]]:
        found = {"linear": _linear, "cubic": _cubic}.get(mode, lambda at, n: [(np.rint(at), np.ones(at.shape))])(at, n)
        return [(padded(index, n), weight) for index, weight in found]

    points, listed = [], grid.rearranged(lambda array: array.reshape(len(array), -1, array.shape[-1])[..., ::-1])
    for axis, n in enumerate(x.shape[2:]):
        g, half = listed.value[..., axis], (n - aligned) / 2
        at = (g + 1) * half - 0.5 * (not aligned)
        points.append(_coordinate(step, at, (np.abs(g) + 1) * half, listed.radius[..., axis] * half))
    return _sample(step, x, points, taps).rearranged(lambda array: array.reshape(*x.shape[:2], *grid.shape[1:-1]))


def _within_one(at: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(index, weight * (at >= -1) * (at <= size)) for index, weight in _linear(at.clip(0, size - 1), size)]


def _region(step: Step, x: Bounded, box: Bounded) -> Bounded:
    given, arithmetic = step.attributes, step.arithmetic
    bins = given.get("output_height", 1), given.get("output_width", 1)
    centred = given.get("coordinate_transformation_mode") == "half_pixel"  # Before opset 16 it never was.
    box = arithmetic.multiply(box, step.number("spatial_scale", 1)).rearranged(lambda a: a.reshape(2, 2).T[::-1])
    lines, counts, doubtful = [], [], False
    for (start, end), reach, n in zip(box.value, box.radius.sum(1), bins, strict=True):
        width = (end - start if centred else max(end - start, 1.0)) / n
        count = given.get("sampling_ratio", 0)
        if count <= 0:
            count = int(np.ceil(width))
            doubtful |= width != count and np.ceil(width - reach / n) != np.ceil(width + reach / n)
        if not 0 < count <= 4 * max(x.shape[2:]):
            raise NoRule
        at = start - 0.5 * centred + (np.arange(n * count) + 0.5) * width / count
        lines.append(_coordinate(step, at, abs(start) + abs(end) + 1, reach))
        counts.append(count)
    rows, columns = lines
    points = [
        rows.rearranged(lambda array: np.repeat(array, columns.value.size)[None]),
        columns.rearranged(lambda array: np.tile(array, rows.value.size)[None]),
    ]
    read = _sample(step, x, points, _within_one)
    y = arithmetic.mean(read.rearranged(lambda a: a.reshape(-1, bins[0], counts[0], bins[1], counts[1])), (2, 4))
    return Bounded(y.value, y.radius + (np.inf if doubtful else 0)).rearranged(lambda array: array.squeeze((2, 4)))


def _roi_align(step: Step) -> Bounded:
    x, boxes, items = step.operands
    if step.attributes.get("mode", "avg") != "avg" or not items.value.size or not np.isfinite(boxes.value).all():
        raise NoRule
    parts = [
        _region(step, x.rearranged(partial(_part, slice(item, item + 1))), boxes.rearranged(partial(_part, index)))
        for index, item in enumerate(items.value.tolist())
    ]
    return Bounded(np.stack([part.value for part in parts]), np.stack([part.radius for part in parts]))


def _part(index: int | slice, array: np.ndarray) -> np.ndarray:
    return array[index]


def _deformable(step: Step) -> Bounded:
    (x, w, offset), bias, mask, given = step.operands[:3], step.optional(3), step.optional(4), step.attributes
    kernel, places, groups = w.shape[2:], offset.shape[2:], given.get("group", 1)
    window, maps = windows.window_of(given, kernel, x.shape[2:]), x.shape[0] * given.get("offset_group", 1)
    shifts = offset.rearranged(lambda array: array.reshape(maps, prod(kernel), len(kernel), -1))
    points = []
    for axis, (tap, place) in enumerate(zip(np.indices(kernel), np.indices(places), strict=True)):
        base = tap.reshape(-1, 1) * window.dilations[axis] + place.ravel() * window.strides[axis] - window.pads[axis][0]
        shift = shifts.value[:, :, axis]
        at = _coordinate(step, base + shift, np.abs(base) + np.abs(shift), shifts.radius[:, :, axis])
        points.append(at.rearranged(lambda array: array.reshape(maps, -1)))
    columns = _sample(step, x.rearranged(lambda array: array.reshape(maps, -1, *x.shape[2:])), points, _linear)
    if mask is not None:
        columns = step.arithmetic.multiply(columns, mask.rearranged(lambda array: array.reshape(maps, 1, -1)))
    y = products.matrix_product(
        step,
        w.rearranged(lambda array: array.reshape(groups, len(array) // groups, -1)),
        columns.rearranged(lambda array: array.reshape(x.shape[0], groups, -1, prod(places))),
    ).rearranged(lambda array: array.reshape(x.shape[0], -1, *places))
    if bias is None:
        return y
    return products.with_bias(step, prod(w.shape[1:]), y, bias.rearranged(lambda a: a.reshape(-1, *[1] * len(kernel))))


RULES: dict[str, Rule] = {"GridSample": _grid_sample, "RoiAlign": _roi_align, "DeformConv": _deformable}
