"""Bound comparisons, roundings and choices. Only an incoming error makes them uncertain, so two tie rules differ."""

import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.core.protos import numpy_type
from onnxdiff.reference import formats
from onnxdiff.reference.arithmetic import Function, monotone
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.elementwise import on_integers
from onnxdiff.reference.rules.step import Rule, Step


def _comparison(function: Function) -> Rule:
    def rule(step: Step) -> Bounded:
        a, b = step.operands
        value = function(a.value, b.value)
        if a.error is None and b.error is None:
            return Bounded(value)
        reach = a.radius + b.radius
        return Bounded(value, 1.0 * ((reach > 0) & (gap(a.value, b.value) <= reach)))

    return rule


def _logic(function: Function) -> Rule:
    def rule(step: Step) -> Bounded:
        y = on_integers(function, *step.operands)
        return y if y.error is None else Bounded(y.value, np.minimum(y.error, 1.0))

    return rule


def _classify(step: Step) -> Bounded:
    x, given = step.x, step.attributes
    if step.op == "IsNaN":
        value = np.isnan(x.value)
    else:
        value = np.isinf(x.value) & np.where(
            x.value > 0, given.get("detect_positive", 1), given.get("detect_negative", 1)
        ).astype(bool)
    return Bounded(value, None if x.error is None else 1.0 * np.isinf(x.error))


def _where(step: Step) -> Bounded:
    condition, a, b = step.operands
    value = np.where(condition.value, a.value, b.value)
    if all(x.error is None for x in step.operands):
        return Bounded(value)
    error = np.where(condition.value, a.radius, b.radius)
    if condition.error is not None:
        error = np.where(condition.error > 0, gap(a.value, b.value) + np.maximum(a.radius, b.radius), error)
    return Bounded(value, error)


def _cast(step: Step) -> Bounded:
    x, target = step.x, numpy_type(step.attributes["to"])
    if is_float(target):
        value = formats.round_to(x.value, target.name)
        if x.error is None:
            return Bounded(value)
        # Both the reference's value and the kernel's are rounded.
        rounding = 2 * formats.unit_roundoff(target.name) * np.abs(value) + formats.smallest(target.name)
        return Bounded(value, x.error + np.where((x.error > 0) & np.isfinite(value), rounding, 0.0))
    if x.error is None:
        return Bounded(x.value.astype(target))
    if target == np.bool_:
        return Bounded(x.value != 0, 1.0 * ((x.error > 0) & (np.abs(x.value) <= x.error)))
    return Bounded(x.value.astype(target), monotone(np.trunc, x).error if is_float(x.value.dtype) else x.error)


def _extreme_index(step: Step) -> Bounded:
    x, axis, keep = step.x, step.attributes.get("axis", 0), step.attributes.get("keepdims", 1)
    find = np.argmax if step.op == "ArgMax" else np.argmin
    if step.attributes.get("select_last_index"):
        index = x.shape[axis] - 1 - find(np.flip(x.value, axis), axis, keepdims=True)
    else:
        index = find(x.value, axis, keepdims=True)
    y = Bounded(index.astype(np.int64))
    if x.error is not None:
        best = x.rearranged(lambda array: np.take_along_axis(array, index, axis))
        reach = x.error + best.radius
        rivals = (reach > 0) & (gap(x.value, best.value) <= reach)
        np.put_along_axis(rivals, index, False, axis)
        y = Bounded(y.value, np.where(rivals.any(axis, keepdims=True), np.inf, 0.0))
    return y if keep else y.rearranged(lambda array: array.squeeze(axis))


def _top(step: Step) -> tuple[Bounded, Bounded]:
    axis, count = step.attributes.get("axis", -1), step.operands[1].value.item()
    x = step.x.rearranged(lambda array: np.moveaxis(array, axis, -1))
    if step.attributes.get("largest", 1):
        order = x.shape[-1] - 1 - np.argsort(x.value[..., ::-1], -1, kind="stable")[..., ::-1]
        values = monotone(lambda array: np.sort(array, -1)[..., ::-1], x)
    else:
        order = np.argsort(x.value, -1, kind="stable")
        values = monotone(lambda array: np.sort(array, -1), x)
    # No framework promises an order among equal elements.
    reach = values.radius[..., 1:] + values.radius[..., :-1]
    close = gap(values.value[..., 1:], values.value[..., :-1]) <= reach
    error = np.zeros(x.shape)
    error[..., 1:][close] = error[..., :-1][close] = np.inf

    def leading(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array[..., :count], -1, axis)

    return values.rearranged(leading), Bounded(order.astype(np.int64), error).rearranged(leading)


def _threshold(step: Step) -> Bounded:
    alpha = step.attributes.get("alpha", 1.0)
    y = monotone(lambda v: np.where(v > alpha, v, 0.0), step.x)
    return y if alpha >= 0 or y.error is None else Bounded(y.value, y.error + step.x.radius)


RULES: dict[str, Rule] = {
    "Floor": lambda step: monotone(np.floor, step.x),
    "Ceil": lambda step: monotone(np.ceil, step.x),
    "Round": lambda step: monotone(np.rint, step.x),
    "Sign": lambda step: monotone(np.sign, step.x),
    "ThresholdedRelu": _threshold,
    "Equal": _comparison(np.equal),
    "Less": _comparison(np.less),
    "LessOrEqual": _comparison(np.less_equal),
    "Greater": _comparison(np.greater),
    "GreaterOrEqual": _comparison(np.greater_equal),
    "Not": _logic(np.logical_not),
    "And": _logic(np.logical_and),
    "Or": _logic(np.logical_or),
    "Xor": _logic(np.logical_xor),
    "IsNaN": _classify,
    "IsInf": _classify,
    "Where": _where,
    "Cast": _cast,
    "ArgMax": _extreme_index,
    "ArgMin": _extreme_index,
    "TopK": _top,
}
