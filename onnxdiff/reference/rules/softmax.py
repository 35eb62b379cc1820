"""Softmax and its losses. Bounds are worked out on logarithms, so that the huge values of a mask cost nothing."""

from operator import itemgetter

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.reference import tolerances
from onnxdiff.reference.arithmetic import Arithmetic, monotone, scaled
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import NoRule, Rule, Step

_BLOCK = 1 << 14


def _peak(x: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0.0)


def _log_sum_exp(x: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    peak = _peak(x, axes)
    return peak + np.log(np.exp(x - peak).sum(axes, keepdims=True))


def _log_sum_exp_of_others(x: np.ndarray, axis: int) -> np.ndarray:
    peak, best = _peak(x, axis), x.argmax(axis, keepdims=True)
    terms = np.exp(x - peak)
    others = peak + np.log(terms.sum(axis, keepdims=True) - terms)
    rest = x.copy()  # Taking the largest term from the sum would cancel.
    np.put_along_axis(rest, best, -np.inf, axis)
    np.put_along_axis(others, best, _log_sum_exp(rest, axis), axis)
    return others


def _sum_error(arithmetic: Arithmetic, terms: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The relative error of a sum of exponentials, which is the absolute error of its logarithm."""
    own = arithmetic.summation_error(terms, axes) / terms.sum(axes, keepdims=True)
    return own + arithmetic.units(tolerances.FUNCTION)


def log_sum_exp(arithmetic: Arithmetic, x: Bounded, axes: tuple[int, ...]) -> Bounded:
    y, peak = monotone(lambda array: _log_sum_exp(array, axes), x), _peak(x.value, axes)
    own = _sum_error(arithmetic, np.exp(x.value - peak), axes) + arithmetic.units(tolerances.ARITHMETIC) * (
        np.abs(peak) + np.abs(y.value)
    )
    return arithmetic.result(y.value, own, y.radius)


def _log_limits(shifted: np.ndarray, error: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest log-softmax under the incoming error."""
    low, high = shifted - error, shifted + error
    lowest = -np.logaddexp(0.0, _log_sum_exp_of_others(high, axis) - low)
    highest = -np.logaddexp(0.0, _log_sum_exp_of_others(low, axis) - high)
    unknown = np.isinf(error).any(axis, keepdims=True)
    return np.where(unknown, -np.inf, lowest), np.where(unknown, 0.0, highest)


def _log_softmax(arithmetic: Arithmetic, x: Bounded, axis: int) -> Bounded:
    shifted = x.value - x.value.max(axis, keepdims=True, initial=-np.inf)
    terms = np.exp(shifted)
    y = shifted - np.log(terms.sum(axis, keepdims=True))
    low, high = (y, y) if x.error is None or not y.size else _log_limits(shifted, x.error, axis)
    # Some kernels subtract max + log(sum) in one step, at the size of the logits.
    size = np.abs(y) + arithmetic.native * np.abs(_peak(x.value, axis))
    own = _sum_error(arithmetic, terms, (axis,)) + arithmetic.units(tolerances.ARITHMETIC) * size
    return arithmetic.result(y, own, np.maximum(gap(low, y), gap(high, y)))


def _softmax(step: Step) -> Bounded:
    """Some rows at a time, since attention's scores grow with the square of the length."""
    axis = step.attributes.get("axis", -1)
    if step.x.value.size <= _BLOCK:
        return _shares(step.arithmetic, step.x, axis)
    last = step.x.rearranged(lambda array: np.moveaxis(array, axis, -1))
    rows = last.rearranged(lambda array: array.reshape(-1, last.shape[-1]))
    value, error, height = np.empty(rows.shape), np.empty(rows.shape), max(1, _BLOCK // rows.shape[1])
    for block in (slice(start, start + height) for start in range(0, len(value), height)):
        part = _shares(step.arithmetic, rows.rearranged(itemgetter(block)), -1)
        value[block], error[block] = part.value, part.radius
    return Bounded(value, error).rearranged(lambda array: np.moveaxis(array.reshape(last.shape), -1, axis))


def _shares(arithmetic: Arithmetic, x: Bounded, axis: int) -> Bounded:
    shifted = x.value - x.value.max(axis, keepdims=True, initial=-np.inf)
    terms = np.exp(shifted)
    total = terms.sum(axis, keepdims=True)
    y = terms / total
    own = _sum_error(arithmetic, terms, (axis,)) * y
    if arithmetic.native:
        # Kernels clamp the exponent, which shows only far below a rounding of the row's sum of 1.
        log = shifted - np.log(total)
        own = own + arithmetic.sum_unit * (2 * tolerances.ARGUMENT * scaled(y, log) + arithmetic.sum_unit)
    if x.error is None:
        return arithmetic.result(y, own)
    up, down = np.exp(shifted + x.error), np.exp(shifted - x.error)
    if up.max(initial=0) <= 2:  # No divisor is then below a half, so taking a term from its sum loses nothing.
        low, high = down / (up.sum(axis, keepdims=True) - up + down), up / (down.sum(axis, keepdims=True) - down + up)
    else:
        low, high = map(np.exp, _log_limits(shifted, x.error, axis))
    return arithmetic.result(y, own, np.maximum(gap(low, y), gap(high, y)))


def _likelihood_loss(step: Step, log_shares: Bounded) -> Bounded:
    arithmetic, labels, weights = step.arithmetic, step.operands[1], step.optional(2)
    if labels.radius.any():
        raise NoRule
    counted = np.asarray(labels.value != step.attributes.get("ignore_index"))
    index = np.where(counted, labels.value, 0)
    picked = log_shares.rearranged(lambda a: np.where(counted, np.take_along_axis(a, index[:, None], 1)[:, 0], 0.0))
    weight = Bounded(1.0 * counted) if weights is None else weights.rearranged(lambda a: a[index] * counted)
    losses = arithmetic.multiply(Bounded(-picked.value, picked.error), weight)
    reduction, axes = step.attributes.get("reduction", "mean"), tuple(range(index.ndim))
    if reduction == "none":
        return losses
    total = arithmetic.total(losses, axes)
    if reduction == "mean":
        total = arithmetic.divide(
            total, Bounded(weight.value.sum()) if weights is None else arithmetic.total(weight, axes)
        )
    return total.rearranged(lambda array: array.reshape(()))


def _cross_entropy(step: Step) -> tuple[Bounded, Bounded]:
    log_shares = _log_softmax(step.arithmetic, step.x, 1)
    return _likelihood_loss(step, log_shares), log_shares


RULES: dict[str, Rule] = {
    "Softmax": _softmax,
    "LogSoftmax": lambda step: _log_softmax(step.arithmetic, step.x, step.attributes.get("axis", -1)),
    "NegativeLogLikelihoodLoss": lambda step: _likelihood_loss(step, step.x),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
