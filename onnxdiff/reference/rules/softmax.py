"""Softmax and its losses. Bounds are worked out on logarithms, so that the huge values of a mask cost nothing."""

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.reference import tolerances
from onnxdiff.reference.arithmetic import Arithmetic, monotone, scaled
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import NoRule, Rule, Step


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


def _sum_error(arithmetic: Arithmetic, shifted: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The relative error of a sum of exponentials, which is the absolute error of its logarithm."""
    terms = np.exp(shifted)
    own = arithmetic.summation_error(terms, axes) / terms.sum(axes, keepdims=True)
    return own + arithmetic.units(tolerances.FUNCTION)


def log_sum_exp(arithmetic: Arithmetic, x: Bounded, axes: tuple[int, ...]) -> Bounded:
    y, peak = monotone(lambda array: _log_sum_exp(array, axes), x), _peak(x.value, axes)
    own = _sum_error(arithmetic, x.value - peak, axes) + arithmetic.units(tolerances.ARITHMETIC) * (
        np.abs(peak) + np.abs(y.value)
    )
    return arithmetic.result(y.value, own, y.radius)


def _log_shares(arithmetic: Arithmetic, x: Bounded, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Log-softmax, its lowest and highest value under the incoming error, and its own absolute error."""
    shifted = x.value - x.value.max(axis, keepdims=True, initial=-np.inf)
    y = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    own = _sum_error(arithmetic, shifted, (axis,))
    if x.error is None or not y.size:
        return y, y, y, own
    low, high = shifted - x.error, shifted + x.error
    lowest = -np.logaddexp(0.0, _log_sum_exp_of_others(high, axis) - low)
    highest = -np.logaddexp(0.0, _log_sum_exp_of_others(low, axis) - high)
    unknown = np.isinf(x.error).any(axis, keepdims=True)
    return y, np.where(unknown, -np.inf, lowest), np.where(unknown, 0.0, highest), own


def _log_softmax(arithmetic: Arithmetic, x: Bounded, axis: int) -> Bounded:
    y, low, high, own = _log_shares(arithmetic, x, axis)
    # Some kernels subtract max + log(sum) in one step, at the size of the logits.
    size = np.abs(y) + arithmetic.native * np.abs(_peak(x.value, axis))
    own = own + arithmetic.units(tolerances.ARITHMETIC) * size
    return arithmetic.result(y, own, np.maximum(gap(low, y), gap(high, y)))


def _softmax(step: Step) -> Bounded:
    arithmetic = step.arithmetic
    log, low, high, relative = _log_shares(arithmetic, step.x, step.attributes.get("axis", -1))
    y = np.exp(log)
    own = relative * y
    if arithmetic.native:
        # Kernels clamp the exponent, which shows only far below a rounding of the row's sum of 1.
        own = own + arithmetic.sum_unit * (2 * tolerances.ARGUMENT * scaled(y, log) + arithmetic.sum_unit)
    return arithmetic.result(y, own, np.maximum(gap(np.exp(low), y), gap(np.exp(high), y)))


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
