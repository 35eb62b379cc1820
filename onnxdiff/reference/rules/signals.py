"""Evenly spaced numbers, and the Fourier transform."""

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import NoRule, Rule, Step

_LONGEST = 1 << 27


def _range(step: Step) -> Bounded:
    first, _, stride = step.operands
    start, limit, delta = (x.value.item() for x in step.operands)
    count = max(int(-((start - limit) // delta) if isinstance(delta, int) else np.ceil((limit - start) / delta)), 0)
    if count > _LONGEST:
        raise ValueError(f"it has {count} elements")
    index = np.arange(count, dtype=first.value.dtype)
    value, arithmetic = start + index * delta, step.arithmetic
    incoming = first.radius.item() + index * stride.radius.item()
    size = np.maximum(np.abs(value), abs(start))
    whole = start % 1 == delta % 1 == 0 and size.max(initial=0) * formats.unit_roundoff(arithmetic.dtype) <= 1
    if whole or not is_float(value.dtype):
        return Bounded(value, incoming)
    # ONNX defines it by adding the step again and again, and ONNX Runtime does so.
    drift = arithmetic.native * index * formats.unit_roundoff(arithmetic.dtype)
    return arithmetic.result(value, (arithmetic.units(tolerances.ARITHMETIC) + drift) * size, incoming)


def _fourier(step: Step) -> Bounded:
    x, length, listed, given = step.x, step.optional(1), step.optional(2), step.attributes
    axis = given.get("axis", -2 if listed is None else listed.value.item()) % x.value.ndim
    if (given.get("inverse") and given.get("onesided")) or not np.isfinite(x.value).all():
        raise NoRule
    n = x.shape[axis] if length is None else length.value.item()
    signal = x.value @ np.array([1, 1j][: x.shape[-1]])
    y = (np.fft.ifft if given.get("inverse") else np.fft.fft)(signal, n, axis)
    y = y.take(range(n // 2 + 1), axis) if given.get("onesided") else y
    size, incoming = (
        each.take(range(min(n, x.shape[axis])), axis).sum((axis, -1), keepdims=True) / n ** given.get("inverse", 0)
        for each in (np.abs(x.value), x.radius)
    )
    # Each halving rounds once more. For other lengths, Bluestein's method runs three longer transforms.
    own = step.arithmetic.units(tolerances.DOT + tolerances.ARITHMETIC * np.log2(n)) * size
    return step.arithmetic.result(np.stack([y.real, y.imag], -1), own, incoming)


RULES: dict[str, Rule] = {"Range": _range, "DFT": _fourier}
