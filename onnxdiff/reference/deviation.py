"""How two bounded tensors differ."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from onnxdiff.core.arrays import gap, rounds
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.pattern import describe_difference
from onnxdiff.reference.sampling import element_sizes, typical_size

_RANGES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True, eq=False)
class Deviation:
    excess: float
    """The largest difference as a multiple of its bound. Infinite for NaN against a number, or unequal exact values."""
    share: float
    """Of the elements, those outside their bound."""
    _a: np.ndarray = field(repr=False)
    _b: np.ndarray = field(repr=False)
    _bound: np.ndarray = field(repr=False)
    _outside: np.ndarray = field(repr=False)

    @property
    def agrees(self) -> bool:
        return self.excess <= 1

    @cached_property
    def relative(self) -> float:
        """The RMS difference over the larger RMS size, where both are finite."""
        finite = np.isfinite(self._a) & np.isfinite(self._b)
        a, b = self._a[finite], self._b[finite]
        sizes = [np.abs(x).astype(np.float64) for x in (a, b)]
        scale = max(size.max(initial=0.0) for size in sizes)
        if scale == 0:
            return 0.0
        return float(np.linalg.norm(gap(a, b) / scale) / max(np.linalg.norm(size / scale) for size in sizes))

    @property
    def is_finite(self) -> bool:
        """Whether `relative` counts all the elements that differ."""
        return all(np.isfinite(x[self._outside]).all() for x in (self._a, self._b))

    @cached_property
    def vacuous(self) -> float:
        """Of the elements, those whose bound is too wide, against their own and the typical size, to check them."""
        if not self._bound.any():
            return 0.0
        size = np.fmax(np.maximum(np.abs(self._a), np.abs(self._b)), max(map(typical_size, (self._a, self._b))))
        # Where both sides are zero, there is no size of its own to hold a bound against.
        size = np.where(size > 0, size, size.max(initial=0.0, where=np.isfinite(size)) or np.inf)
        return float(np.mean((self._bound > tolerances.VACUOUS * size) | np.isinf(self._bound)))

    def outside_above(self, floor: float) -> np.ndarray:
        """Which elements differ, of those that lie above the floor on a side."""
        return np.asarray(self._outside & (np.maximum(self._a, self._b) > floor))

    def is_loose(self, relative: float) -> bool:
        """Whether some bound could hide a gap of this share of the values' size, or any gap between integers."""
        if not rounds(self._b.dtype):
            return bool(self._bound.any())
        size = np.minimum(element_sizes(self._b), tolerances.OUTSIZED * typical_size(self._b))
        return bool((self._bound > relative * size).any())

    def describe(self) -> str:
        """One sentence: how many elements differ, where they lie, and the worst of them, `a` against `b`."""
        if self.agrees:
            return "All elements agree to rounding."
        return describe_difference(self._a, self._b, self._outside)


def deviation(a: Bounded, b: Bounded) -> Deviation:
    """Compare two tensors of equal shape, allowing each its own error."""
    if a.shape != b.shape:
        raise ValueError(f"cannot compare shapes {a.shape} and {b.shape}")
    with np.errstate(all="ignore"):
        x, y = np.asarray(a.widened().value), np.asarray(b.widened().value)
        bound = np.asarray(a.radius if b.error is None else b.error if a.error is None else a.error + b.error)
        distance = gap(x, y)
        ratio = np.divide(distance, bound, out=np.zeros(x.shape), where=distance > 0)
        if not np.isfinite(ratio).all():
            excused = np.isinf(bound) | _overflows_to(x, y, bound) | _overflows_to(y, x, bound)
            ratio = np.where(excused, 0.0, np.where(np.isnan(ratio), np.inf, ratio))
    outside = np.asarray(ratio > 1)
    return Deviation(
        float(ratio.max(initial=0.0)), int(np.count_nonzero(outside)) / max(x.size, 1), x, y, bound, outside
    )


def _overflows_to(finite: np.ndarray, infinite: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Where a number is within its bound of the end of a format's range, and the other side went over."""
    if finite.dtype.kind != "f" or infinite.dtype.kind != "f":
        return np.zeros(finite.shape, bool)
    at_edge = np.any([np.abs(np.abs(finite) - formats.largest(name)) < bound for name in _RANGES], axis=0)
    return at_edge & (infinite == np.copysign(np.inf, finite))
