"""Rough properties of a tensor, read from a fixed sample of its elements."""

from collections.abc import Iterable

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.reference import tolerances
from onnxdiff.reference.formats import round_bits, unit_of

_SAMPLE = 1024


def _positions(array: np.ndarray) -> tuple[np.ndarray, ...]:
    many = array.size > _SAMPLE
    flat = np.random.default_rng(0).integers(array.size, size=_SAMPLE) if many else np.arange(array.size)
    return np.unravel_index(flat, array.shape)


def typical_size(array: np.ndarray) -> float:
    """The median of the distinct magnitudes, so that neither zeros nor a mask's fill value decide it."""
    if array.size == 0:
        return 0.0
    sizes = np.abs(array[_positions(array)] if array.size > _SAMPLE else np.ravel(array)).astype(np.float64)
    distinct = np.unique(round_bits(sizes[np.isfinite(sizes) & (sizes > 0)], 11))
    return float(distinct[(len(distinct) - 1) // 2]) if len(distinct) else 0.0


def is_flat(array: np.ndarray, closeness: float, axes: Iterable[int] | None = None) -> bool:
    """Whether many nonzero elements are within this relative distance of their neighbour along one of the axes."""
    if array.size < 2:
        return False
    positions = _positions(array)
    here = array[positions]
    for axis in range(array.ndim) if axes is None else axes:
        beside = list(positions)
        beside[axis] = positions[axis] - 1
        close = np.abs(array[tuple(beside)] - here) < closeness * np.abs(here)
        if array.shape[axis] > 1 and close.mean() >= tolerances.FLAT_SHARE:
            return True
    return False


def element_sizes(array: np.ndarray) -> np.ndarray:
    """Each element's own size plus the typical one, which is what a gap there is measured against."""
    return np.where(np.isfinite(array), np.abs(array), 0.0) + typical_size(array)


def is_near(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether no gap between the two is large enough to be seen."""
    if a.shape != b.shape or not is_float(a.dtype):
        return np.array_equal(a, b)
    relative = max(tolerances.VISIBLE, tolerances.PARTED_IN_16_BITS * unit_of([a, b]))
    return np.allclose(real(a), real(b), relative, relative * typical_size(real(a)), equal_nan=True)
