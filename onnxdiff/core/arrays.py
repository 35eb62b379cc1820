"""Small functions on NumPy arrays that every layer uses."""

from collections.abc import Iterable, Iterator
from functools import cache

import ml_dtypes
import numpy as np

_ELEMENTS = 1 << 15


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Flat, corresponding parts of arrays of one shape. They fit a core's cache, and so do a formula's temporaries."""
    flat = [np.ravel(array) for array in arrays]
    for start in range(0, flat[0].size, _ELEMENTS):
        yield tuple(array[start : start + _ELEMENTS] for array in flat)


def equal(first: np.ndarray, second: np.ndarray) -> bool:
    """`numpy.array_equal`, which stops at the first block that differs."""
    return first.shape == second.shape and all((a == b).all() for a, b in blocks(first, second))


@cache
def is_float(dtype: np.dtype | str) -> bool:
    """8-bit floats have no rounding bounds, and are compared exactly. NumPy gives only one of them the kind "f"."""
    dtype = np.dtype(dtype)
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == ml_dtypes.bfloat16


@cache
def dtype_name(dtype: np.dtype) -> str:
    """NumPy works it out anew each time, in Python."""
    return dtype.name


@cache
def rounds(dtype: np.dtype | str) -> bool:
    """Whether it is a float, or a complex number of two."""
    return is_float(dtype) or np.dtype(dtype).kind == "c"


def real(array: np.ndarray) -> np.ndarray:
    """Numbers to compare by, for any dtype."""
    with np.errstate(all="ignore"):
        return (array.real + array.imag / 2 if np.iscomplexobj(array) else array).astype(np.float64)


def gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b| in float64: zero for two NaNs or equal infinities, infinite for NaN against anything else."""
    with np.errstate(all="ignore"):
        if a.dtype.kind in "biu" and b.dtype.kind in "biu":
            return np.maximum(np.abs(np.subtract(a, b, dtype=np.float64)), a != b)
        distance = np.asarray(np.abs(a - b), np.float64)
        odd = np.isnan(distance)
        if odd.any():
            distance = np.where(odd, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.inf), distance)
        return distance


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are identical, so that NaN equals itself and 0.0 differs from -0.0."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.nbytes <= _ELEMENTS:
        return first.tobytes() == second.tobytes()
    word = np.uint8 if first.nbytes % 8 else np.uint64
    return equal(bytes_of(first).view(word), bytes_of(second).view(word))


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8)


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and all(
        (x == y).all() or ((x == y) | ((x != x) & (y != y))).all() for x, y in blocks(a, b)
    )


def holds_sines(array: np.ndarray) -> bool:
    """Whether it looks like a table of positions or frequencies: those peak at exactly 1, as no drawn weight does."""
    return is_float(array.dtype) and bool(array.max(initial=0) == 1 and -1 <= array.min() < 1)


def rms(array: np.ndarray) -> float:
    """The root mean square of the finite elements."""
    if array.dtype == np.float32 and array.size and (squares := _squares(array)) < np.inf:
        return float(np.sqrt(squares / array.size))
    values = np.asarray(array, np.float64).ravel()
    values = values if np.isfinite(values).all() else values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        norm = np.linalg.norm(values)
    if not 0 < norm < np.inf and (largest := np.abs(values).max(initial=0)):
        norm = largest * np.linalg.norm(values / largest)  # The squares have left float64's range.
    return float(norm / np.sqrt(max(values.size, 1)))


def _squares(array: np.ndarray) -> float:
    """Their sum, with no copy in float64. No square of a float32 leaves that range."""
    flat = array.ravel("K")
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def norm(arrays: Iterable[np.ndarray]) -> float:
    """Of all their finite elements, as one vector."""
    return float(np.sqrt(sum(rms(array) ** 2 * array.size for array in arrays)))


def relative_gap(a: np.ndarray, b: np.ndarray, floor: float = 0.0) -> float:
    """The RMS gap over the larger RMS size, or over `floor`. Infinite where only one is finite, or the sizes differ."""
    if a.size != b.size:
        return np.inf
    x, y = (each.ravel() if each.dtype in (np.float32, np.float64) else real(each).ravel() for each in (a, b))
    if x.dtype == y.dtype == np.float32 and x.size:
        with np.errstate(all="ignore"):
            squares = sum(_squares(own - other) for own, other in blocks(x, y))
        if squares < np.inf:
            return float(np.sqrt(squares / x.size)) / (max(rms(x), rms(y), floor) or 1.0)
    distance = gap(x, y)
    return rms(distance) / (max(rms(x), rms(y), floor) or 1.0) if np.isfinite(distance).all() else np.inf


def largest_gap(expected: np.ndarray, found: np.ndarray) -> float:
    """The largest gap over the largest finite size that was expected. Infinite where the sizes differ."""
    if expected.size != found.size:
        return np.inf
    x, y = real(expected).ravel(), real(found).ravel()
    largest, scale = float(gap(x, y).max(initial=0)), float(np.abs(x[np.isfinite(x)]).max(initial=0))
    return 0.0 if not largest else largest / scale if scale else np.inf


def is_constant(array: np.ndarray) -> bool:
    return bool(array.size) and all((block == array.flat[0]).all() for (block,) in blocks(array))
