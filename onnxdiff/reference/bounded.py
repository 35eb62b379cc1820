"""A tensor together with how far an honest computation of it may be off."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxdiff.reference.formats import is_float

_LARGEST_WIDENED = 1 << 22


@dataclass(frozen=True, eq=False)
class Bounded:
    value: np.ndarray
    """Floats are float64. Only an exact float32 tensor of millions of elements is left as it is, to spare a copy."""
    error: np.ndarray | None = None
    """A float64 bound of the same shape, or None where the value is exact. Infinity says that nothing is known."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def radius(self) -> np.ndarray:
        """The error, with zeros for an exact value."""
        return np.broadcast_to(0.0, self.shape) if self.error is None else self.error

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Bounded":
        """The same movement of elements, applied to the value and to its error."""
        return Bounded(move(self.value), None if self.error is None else move(self.error))

    def widened(self) -> "Bounded":
        return Bounded(self.value.astype(np.float64, copy=False), self.error) if is_float(self.value.dtype) else self


def exact(array: np.ndarray) -> Bounded:
    array = np.asarray(array)
    keep = array.dtype == np.float32 and array.size > _LARGEST_WIDENED
    with np.errstate(invalid="ignore"):
        return Bounded(array) if keep else Bounded(array).widened()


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


def real(array: np.ndarray) -> np.ndarray:
    """Numbers to compare by, for any dtype."""
    with np.errstate(all="ignore"):
        return (array.real + array.imag / 2 if np.iscomplexobj(array) else array).astype(np.float64)
