"""Batch, layer, instance, group and local response normalisation."""

from math import prod

import numpy as np

from onnxdiff.reference import tolerances
from onnxdiff.reference.arithmetic import Arithmetic
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import Rule, Step


def _inner(step: Step) -> Arithmetic:
    """A 16-bit kernel keeps its statistics in float32."""
    return Arithmetic(step.arithmetic.accumulator, step.arithmetic.native)


def _moments(step: Step, x: Bounded, axes: tuple[int, ...]) -> tuple[Bounded, Bounded]:
    arithmetic = _inner(step)
    mean = arithmetic.mean(x, axes)
    centred = x.value - mean.value
    variance = arithmetic.mean(Bounded(np.square(centred)), axes)
    # An error in the mean shifts all elements alike, so it counts only squared.
    error = variance.radius + np.square(mean.radius)
    if x.error is not None:
        error = error + (x.error * (2 * np.abs(centred) + x.error)).mean(axes, keepdims=True)
    if arithmetic.native:
        updates = 2 * arithmetic.units(tolerances.ARITHMETIC) * np.abs(mean.value) * np.sqrt(variance.value)
        squares = arithmetic.mean(Bounded(np.square(x.value)), axes)
        limit = tolerances.ONE_PASS_VARIANCE * (variance.value + step.attributes.get("epsilon", 1e-5))
        one_pass = squares.radius + 2 * np.abs(mean.value) * arithmetic.mean(Bounded(x.value), axes).radius
        error = error + updates + one_pass * limit / np.maximum(np.maximum(squares.value, limit), 1e-300)
    return mean, arithmetic.result(variance.value, 0.0, error)


def _inverse_deviation(step: Step, variance: Bounded) -> Bounded:
    arithmetic, epsilon = _inner(step), step.number("epsilon", 1e-5)
    lowest = np.minimum(variance.value, 0.0) + epsilon.value / 2
    return arithmetic.smooth(lambda v: 1 / np.sqrt(np.maximum(v, lowest)), arithmetic.add(variance, epsilon))


def _affine(step: Step, x: Bounded, mean: Bounded, variance: Bounded, gain: Bounded, bias: Bounded | None) -> Bounded:
    arithmetic = step.arithmetic
    y = _inner(step).multiply(
        _inner(step).subtract(x, mean), _inner(step).multiply(_inverse_deviation(step, variance), gain)
    )
    return arithmetic.add(y, bias or Bounded(np.array(0.0)))


def _per_channel(step: Step) -> list[Bounded]:
    trailing = [1] * (step.x.value.ndim - 2)
    return [operand.rearranged(lambda array: array.reshape(-1, *trailing)) for operand in step.operands[1:]]


def _batch(step: Step) -> tuple[Bounded, ...]:
    gain, bias, mean, variance = _per_channel(step)
    if not step.attributes.get("training_mode"):
        return (_affine(step, step.x, mean, variance, gain, bias),)
    arithmetic, kept = step.arithmetic, step.number("momentum", 0.9)
    moments = _moments(step, step.x, (0, *range(2, step.x.value.ndim)))
    taken = arithmetic.subtract(Bounded(np.array(1.0)), kept)
    running = [
        arithmetic.add(arithmetic.multiply(old, kept), arithmetic.multiply(new, taken)).rearranged(np.ravel)
        for old, new in zip((mean, variance), moments, strict=True)
    ]
    return _affine(step, step.x, *moments, gain, bias), *running


def _instance(step: Step) -> Bounded:
    gain, bias = _per_channel(step)
    return _affine(step, step.x, *_moments(step, step.x, tuple(range(2, step.x.value.ndim))), gain, bias)


def _layer(step: Step) -> tuple[Bounded, ...]:
    rank = step.x.value.ndim
    first = step.attributes.get("axis", -1) % rank
    shape = step.x.shape[first:]

    def unflattened(array: np.ndarray) -> np.ndarray:  # Paddle keeps the gain and bias flat.
        return array.reshape(shape) if array.shape == (prod(shape),) else array

    gain, bias = step.operands[1].rearranged(unflattened), step.optional(2)
    mean, variance = _moments(step, step.x, tuple(range(first, rank)))
    y = _affine(step, step.x, mean, variance, gain, bias and bias.rearranged(unflattened))
    return y, mean, _inverse_deviation(step, variance)


def _group(step: Step) -> Bounded:
    (batch, channels, *_), groups = step.x.shape, step.attributes["num_groups"]
    x = step.x.rearranged(lambda array: array.reshape(batch, groups, channels // groups, -1))
    # The gain has one element a group in opset 18, and one a channel from opset 21.
    gain, bias = (operand.rearranged(lambda array: array.reshape(groups, -1, 1)) for operand in step.operands[1:])
    return _affine(step, x, *_moments(step, x, (2, 3)), gain, bias).rearranged(lambda a: a.reshape(step.x.shape))


def _local_response(step: Step) -> Bounded:
    arithmetic, size = _inner(step), step.attributes["size"]

    def neighbours(array: np.ndarray) -> np.ndarray:
        padded = np.pad(array, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (array.ndim - 2)])
        return np.lib.stride_tricks.sliding_window_view(padded, size, 1)

    squares = arithmetic.multiply(step.x, step.x)
    mean = arithmetic.mean(squares.rearranged(neighbours), (-1,)).rearranged(lambda array: array[..., 0])
    if arithmetic.native:  # A kernel may slide one sum along the channels, which then keeps earlier errors.
        slid = 2 * arithmetic.sum_unit * np.cumsum(mean.value, 1)
        mean = Bounded(mean.value, mean.radius + np.where(np.isfinite(slid), slid, 0.0))
    base = arithmetic.add(arithmetic.multiply(mean, step.number("alpha", 1e-4)), step.number("bias", 1.0))
    exponent = arithmetic.multiply(arithmetic.smooth(np.log, base, 1.0, (0, np.inf)), step.number("beta", 0.75))
    return step.arithmetic.divide(step.x, arithmetic.smooth(np.exp, exponent))


RULES: dict[str, Rule] = {
    "BatchNormalization": _batch,
    "InstanceNormalization": _instance,
    "LayerNormalization": _layer,
    "GroupNormalization": _group,
    "LRN": _local_response,
}
