"""Sums, extremes and pooling."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.reference import tolerances
from onnxdiff.reference.arithmetic import Arithmetic, monotone
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules import windows
from onnxdiff.reference.rules.softmax import log_sum_exp
from onnxdiff.reference.rules.step import NoRule, Rule, Step

Axes = tuple[int, ...]
Reduction = Callable[[Arithmetic, Bounded, Axes], Bounded]


def _total(arithmetic: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    if is_float(x.value.dtype):
        return arithmetic.total(x, axes)
    return x.rearranged(lambda array: array.sum(axes, array.dtype, keepdims=True))


def _absolute(arithmetic: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    return arithmetic.total(Bounded(np.abs(x.value), x.error), axes)


def _squares(arithmetic: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    return arithmetic.total(arithmetic.multiply(x, x), axes)


def _length(arithmetic: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    return arithmetic.smooth(np.sqrt, _squares(arithmetic, x, axes), domain=(0, np.inf))


def _product(arithmetic: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    value = x.value.prod(axes, keepdims=True)
    incoming = (np.abs(x.value) + x.radius).prod(axes, keepdims=True) - np.abs(value)
    count = x.value.size / max(value.size, 1)
    return arithmetic.result(value, arithmetic.units(tolerances.ARITHMETIC + count) * np.abs(value), incoming)


def _largest(_: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    return monotone(lambda array: array.max(axes, keepdims=True), x)


def _smallest(_: Arithmetic, x: Bounded, axes: Axes) -> Bounded:
    return monotone(lambda array: array.min(axes, keepdims=True), x)


def _reduce(reduction: Reduction) -> Rule:
    def rule(step: Step) -> Bounded:
        listed = step.optional(1)
        axes = tuple(step.attributes.get("axes", ()) if listed is None else listed.value.ravel().tolist())
        if not axes and not step.attributes.get("noop_with_empty_axes"):
            axes = tuple(range(step.x.value.ndim))
        if not is_float(step.x.value.dtype) and reduction not in (_total, _largest, _smallest):
            raise NoRule
        y = reduction(step.arithmetic, step.x, axes)
        return y if step.attributes.get("keepdims", 1) else y.rearranged(lambda array: np.squeeze(array, axes))

    return rule


def _global(reduction: Reduction) -> Rule:
    return lambda step: reduction(step.arithmetic, step.x, tuple(range(2, step.x.value.ndim)))


def _running_sum(step: Step) -> Bounded:
    axis, arithmetic = step.operands[1].value.item(), step.arithmetic

    def oriented(array: np.ndarray) -> np.ndarray:
        return np.flip(array, axis) if step.attributes.get("reverse") else array

    def running(array: np.ndarray) -> np.ndarray:
        sums = np.cumsum(oriented(array), axis, array.dtype)
        if step.attributes.get("exclusive"):
            sums = np.delete(np.insert(sums, 0, 0, axis), -1, axis)
        return oriented(sums)

    y = step.x.rearranged(running)
    if not is_float(y.value.dtype):
        return y
    own = arithmetic.units(tolerances.SUM) * running(np.abs(step.x.value))
    if arithmetic.native:
        measured = np.abs(running(step.x.value.astype(arithmetic.accumulator)) - y.value)
        own = own + tolerances.MEASURED * oriented(np.maximum.accumulate(oriented(measured), axis))
        own = own + tolerances.RANDOM_WALK * arithmetic.sum_unit * np.sqrt(running(np.square(y.value)))
    return arithmetic.result(y.value, own, y.radius)


def _pool_window(step: Step) -> tuple[windows.Window, list[tuple[int, int]]]:
    """The window, and the further padding that lets a last, partial window fit under `ceil_mode`."""
    sizes = step.x.shape[2:]
    window = windows.window_of(step.attributes, step.attributes["kernel_shape"], sizes)
    overhang = []
    for n, span, stride, (left, right) in zip(sizes, window.spans, window.strides, window.pads, strict=True):
        extra = -(n + left + right - span) % stride if step.attributes.get("ceil_mode") else 0
        starts_in_padding = n + left + right + extra - span >= n + left
        overhang.append((0, 0 if starts_in_padding else extra))
    return window, overhang


def _average_pool(step: Step) -> Bounded:
    window, overhang = _pool_window(step)
    axes = tuple(range(-len(window.kernel), 0))

    def slide(array: np.ndarray, fill: float = 0) -> np.ndarray:
        return window.slide(windows.pad(windows.pad(array, window.pads, fill), overhang))

    counts = slide(np.ones((1, 1, *step.x.shape[2:])), step.attributes.get("count_include_pad", 0)).sum(axes)
    total = step.arithmetic.total(step.x.rearranged(slide), axes).rearranged(lambda array: array.squeeze(axes))
    return step.arithmetic.result(total.value / counts, 0.0, total.radius / counts)


def _max_pool(step: Step) -> tuple[Bounded, ...]:
    window, overhang = _pool_window(step)
    if not is_float(step.x.value.dtype) or (step.outputs > 1 and step.attributes.get("storage_order")):
        raise NoRule

    def taps(array: np.ndarray, fill: float) -> list[np.ndarray]:
        view = window.slide(windows.pad(windows.pad(array, window.pads, fill), overhang, fill))
        return [view[(..., *offset)] for offset in np.ndindex(*window.kernel)]

    y = monotone(lambda array: reduce(np.maximum, taps(array, -np.inf)), step.x)
    if step.outputs == 1:
        return (y,)
    positions = np.stack(taps(np.arange(step.x.value.size).reshape(step.x.shape), -1))
    index = np.take_along_axis(positions, np.stack(taps(step.x.value, -np.inf)).argmax(0)[None], 0)[0]
    if step.x.error is None:
        return y, Bounded(index)
    highs = np.stack(taps(step.x.value + step.x.error, -np.inf))
    reaches = np.stack(taps(step.x.error, 0)) + y.radius
    contested = ((highs >= y.value - y.radius) & (reaches > 0) & (positions != index)).any(0)
    return y, Bounded(index, np.where(contested, np.inf, 0.0))


RULES: dict[str, Rule] = {
    "ReduceSum": _reduce(_total),
    "ReduceMean": _reduce(Arithmetic.mean),
    "ReduceL1": _reduce(_absolute),
    "ReduceL2": _reduce(_length),
    "ReduceSumSquare": _reduce(_squares),
    "ReduceProd": _reduce(_product),
    "ReduceLogSumExp": _reduce(log_sum_exp),
    "ReduceMax": _reduce(_largest),
    "ReduceMin": _reduce(_smallest),
    "GlobalAveragePool": _global(Arithmetic.mean),
    "GlobalMaxPool": _global(_largest),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "CumSum": _running_sum,
}
