"""Resize, one axis at a time. A kernel rounds its source coordinates, so they are also tried a little to each side."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import NoRule, Rule, Step

Given = Mapping[str, Any]
Taps = tuple[np.ndarray, np.ndarray]
"""Source indices and their weights, with one row for each result."""

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda c: np.ceil(c - 0.5),
    "round_prefer_ceil": lambda c: np.floor(c + 0.5),
}


def _coordinates(given: Given, old: int, new: int, scale: float) -> tuple[np.ndarray, float]:
    """Where each result lies in the source, and the step between them."""
    mode, index = given.get("coordinate_transformation_mode", "half_pixel"), np.arange(new)
    if mode == "align_corners":
        return index * (old - 1) / max(new - 1, 1), (old - 1) / max(new - 1, 1)
    if mode == "asymmetric":
        return index / scale, 1 / scale
    if mode == "pytorch_half_pixel" and new == 1:
        return np.zeros(1), 0.0
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (index + 0.5) / scale - 0.5, 1 / scale
    raise NoRule


def _taps(given: Given, coordinates: np.ndarray, old: int, scale: float) -> Taps:
    mode = given.get("mode", "nearest")
    if mode == "nearest":
        # The ninth digit only removes float64's own error from a coordinate that is a whole or half number.
        index = _NEAREST[given.get("nearest_mode", "round_prefer_floor")](coordinates.round(9))[:, None]
        return index.clip(0, old - 1).astype(np.int64), np.ones(index.shape)
    unmatched = min(scale, 1.0) if given.get("antialias") else 1.0
    reach = int(np.ceil((1 if mode == "linear" else 2) / unmatched))
    index = np.floor(coordinates)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(index - coordinates[:, None]) * unmatched
    if mode == "linear":
        weights = np.maximum(1 - d, 0.0)
    else:
        a = given.get("cubic_coeff_a", -0.75)
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (d < 2) * a * (d - 1) * (d - 2) ** 2)
    if given.get("exclude_outside"):
        weights = weights * ((index >= 0) & (index < old))
    return index.clip(0, old - 1).astype(np.int64), weights / weights.sum(1, keepdims=True)


def _apply(x: np.ndarray, axis: int, index: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shape = (-1, *[1] * (x.ndim - axis - 1))
    return np.asarray(sum(x.take(i, axis) * w.reshape(shape) for i, w in zip(index.T, weights.T, strict=True)))


def _along(step: Step, x: Bounded, axis: int, new: int, scale: float, rounded_scale: bool) -> Bounded:
    given, arithmetic, old = step.attributes, step.arithmetic, x.shape[axis]
    coordinates, stride = _coordinates(given, old, new, scale)
    index, weights = _taps(given, coordinates, old, scale)
    y = _apply(x.value, axis, index, weights)
    error = np.zeros(y.shape) if x.error is None else _apply(x.error, axis, index, np.abs(weights))
    if rounded_scale or (arithmetic.native and not formats.is_short(np.array(stride), "float32")):
        unit = formats.unit_roundoff("float32") if rounded_scale else arithmetic.sum_unit
        slack = 2 * tolerances.ARGUMENT * unit * (np.abs(coordinates) + 1)
        shifted = [_apply(x.value, axis, *_taps(given, coordinates + s, old, scale)) for s in (-slack, slack)]
        error = error + np.maximum(gap(shifted[0], y), gap(shifted[1], y))
    if given.get("mode", "nearest") == "nearest":
        return Bounded(y, error if error.any() else None)
    # The weights are differences of numbers near 1, so a small weight is no more accurate than a large one.
    size = _apply(np.abs(x.value), axis, index, np.ones(weights.shape) * min(scale, 1.0) ** given.get("antialias", 0))
    return arithmetic.result(y, arithmetic.units(tolerances.DOT) * size, error)


def _resize(step: Step) -> Bounded:
    y, scales, sizes = step.x, step.optional(2), step.optional(3)
    if not is_float(y.value.dtype) or step.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule
    for position, axis in enumerate(step.attributes.get("axes") or range(y.value.ndim)):
        old, rounded_scale = y.shape[axis], False
        if sizes is not None and sizes.value.size:
            new = int(sizes.value[position])
            scale = new / old
        elif scales is not None:
            scale, rounded_scale = float(scales.value[position]), bool(scales.radius[position])
            new = int(np.float32(old) * np.float32(scale))
        else:
            raise NoRule
        if scale != 1:
            y = _along(step, y, axis % y.value.ndim, new, scale, rounded_scale)
    return y


RULES: dict[str, Rule] = {"Resize": _resize}
