"""The difference of two tensors in a few hundred bytes: a histogram, and maps of where it lies.

Errors are relative to the values' RMS size, and fall in 26 levels of half a decade that end at the largest error. A
map's cell is one character for its worst element: `.` for none, a letter for the level, a capital where an element is
outside its bound, and `!` for NaN or Inf against a number.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from onnxdiff.core.arrays import gap, real, rms
from onnxdiff.core.layout import Layout, Shape
from onnxdiff.reference.bounded import Bounded

_LEVELS = len(ascii_lowercase)
_ALPHABET = np.array(list(f".{ascii_lowercase}{ascii_uppercase}!"))
_NONFINITE = len(_ALPHABET) - 1
_SAMPLE = 4096
_SAMPLED_CELLS = 12
_CELLS = 32


def sampled_profile(a: np.ndarray, b: np.ndarray, layout: Layout) -> dict[str, Any]:
    """Of two recorded values, which have no bound. It reads an even grid of elements that includes the borders."""
    shape = a.shape or (1,)
    grid, positions = _grid(shape)
    x, y = real(a.reshape(shape)[grid]), real(layout.pick(b, positions))
    return _profile(x, y, None, a.shape, _SAMPLED_CELLS)


def bounded_profile(a: Bounded, b: Bounded) -> dict[str, Any]:
    """Of two results on equal input, arranged alike. It reads every element."""
    x, y, bound = np.atleast_1d(real(a.value), real(b.value), a.radius + b.radius)
    return _profile(x, y, bound, a.shape, _CELLS)


@lru_cache(maxsize=256)
def _grid(shape: Shape) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """As an index for each axis, and as flat positions."""
    counts = list(shape)
    while math.prod(counts) > _SAMPLE:
        # The last two axes make the main map, so they give way last.
        longest = max(range(len(counts)), key=lambda axis: counts[axis] * (2 if axis < len(counts) - 2 else 1))
        counts[longest] = counts[longest] * 3 // 4
    grid = np.ix_(*(np.linspace(0, n - 1, count).round().astype(int) for n, count in zip(shape, counts, strict=True)))
    return grid, np.asarray(np.ravel_multi_index(grid, shape))


def _profile(
    a: np.ndarray, b: np.ndarray, bound: np.ndarray | None, shape: Sequence[int], cells: int
) -> dict[str, Any]:
    distance = gap(a, b)
    finite = np.isfinite(distance)
    differs = finite & (distance > 0)
    size = rms(b) or rms(a) or 1.0
    halves = np.ceil(2 * (np.log10(distance[differs]) - math.log10(size))).astype(int)
    top = int(halves.max()) if halves.size else 0
    codes = np.where(finite, 0, _NONFINITE).astype(np.uint8)
    codes[differs] = np.maximum(halves - top + _LEVELS, 1)
    if bound is not None:
        codes[differs & ~(distance <= bound)] += _LEVELS
    counts = np.bincount(codes.ravel(), minlength=len(_ALPHABET))
    planes = [(codes.ndim - 2, codes.ndim - 1), *([(0, 1)] if codes.ndim > 2 else [])] if codes.ndim > 1 else [(0,)]
    return {
        "bounded": bound is not None,
        "shape": list(shape),
        "top": top,
        "counts": {str(_ALPHABET[code]): int(counts[code]) for code in np.flatnonzero(counts)},
        "maps": [_map(codes, axes, cells) for axes in planes] if codes.size > 1 and codes.any() else [],
    }


def _map(codes: np.ndarray, axes: Sequence[int], cells: int) -> dict[str, Any]:
    """Codes rise with severity, so a maximum keeps the worst element."""
    plane = np.atleast_2d(codes.max(axis=tuple(axis for axis in range(codes.ndim) if axis not in axes)))
    for axis, length in enumerate(plane.shape):
        count = min(length, cells)
        plane = np.maximum.reduceat(plane, np.arange(count) * length // count, axis=axis)
    return {"axes": list(axes), "rows": " ".join("".join(row) for row in _ALPHABET[plane])}
