"""A tensor together with how far an honest computation of it may be off."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import is_float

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
        if self.value.dtype.kind == "c":
            return Bounded(self.value.astype(np.complex128, copy=False), self.error)
        return Bounded(self.value.astype(np.float64, copy=False), self.error) if is_float(self.value.dtype) else self


def exact(array: np.ndarray) -> Bounded:
    array = np.asarray(array)
    keep = array.dtype == np.float32 and array.size > _LARGEST_WIDENED
    with np.errstate(invalid="ignore"):
        return Bounded(array) if keep else Bounded(array).widened()
