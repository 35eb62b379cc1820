"""Float64 arithmetic that carries along the error of an honest computation in a narrower dtype."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded

Function = Callable[..., np.ndarray]


def constant(value: np.ndarray | float, dtype: str) -> Bounded:
    """A number from the graph, which stands for whichever real number was rounded to it."""
    value = np.asarray(value).astype(np.float64)
    certain = formats.is_short(value, dtype) | ~np.isfinite(value)
    if certain.all():
        return Bounded(value)
    relative = np.asarray(Arithmetic(dtype, native=True).units(tolerances.CONSTANT))
    if dtype == "float64":  # Exporters pass many of its constants through float32.
        narrow = formats.round_to(value, "float32") == value
        relative = np.where(narrow, tolerances.CONSTANT * formats.unit_roundoff("float32"), relative)
    return Bounded(value, np.where(certain, 0.0, relative * np.abs(value)))


def monotone(function: Function, *operands: Bounded) -> Bounded:
    """A function that never rounds, and rises with each operand. Only incoming errors reach its result."""
    value = np.asarray(function(*(x.value for x in operands)))
    if all(x.error is None for x in operands):
        return Bounded(value)
    high = np.asarray(function(*(x.value + x.radius for x in operands)))
    low = np.asarray(function(*(x.value - x.radius for x in operands)))
    return Bounded(value, np.maximum(gap(high, value), gap(low, value)))


def scaled(error: np.ndarray | None, factor: np.ndarray) -> np.ndarray | float:
    """error·|factor|, where an exact zero on either side wins against infinity."""
    if error is None:
        return 0.0
    product = error * np.abs(factor)
    odd = np.isnan(product)
    return np.where(odd, 0.0, product) if odd.any() else product


@dataclass(frozen=True)
class Arithmetic:
    dtype: str
    native: bool
    """Whether to cover an honest kernel, or only operands and constants that were rounded differently."""

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def sum_unit(self) -> float:
        return formats.unit_roundoff(self.accumulator)

    def units(self, count: float) -> float:
        """The relative error of a step that is allowed this many roundings."""
        inner = (count if self.native else min(count, tolerances.DEFINITION)) * self.sum_unit
        if self.dtype == self.accumulator:
            return inner
        return inner + (tolerances.HALF_RESULT if self.native else 1) * formats.unit_roundoff(self.dtype)

    def result(self, value: np.ndarray, own: np.ndarray | float, incoming: np.ndarray | float = 0.0) -> Bounded:
        """A rounded result. An infinity or a NaN is certain, unless the incoming error is unbounded."""
        value = np.asarray(value)
        error = np.asarray(own + incoming + formats.underflow(self.dtype) * (value != 0))
        if not (np.isfinite(error).all() and np.isfinite(value).all()):
            unknown = np.where(np.isnan(error), np.inf, error)
            error = np.where(np.isfinite(value), unknown, np.where(np.isinf(incoming), np.inf, 0.0))
        return Bounded(value, error)

    def add(self, a: Bounded, b: Bounded) -> Bounded:
        if self._counts(np.add, a, b):
            return Bounded(np.asarray(a.value + b.value))
        size = np.abs(a.value) + np.abs(b.value)
        return self.result(a.value + b.value, self.units(tolerances.ARITHMETIC) * size, a.radius + b.radius)

    def subtract(self, a: Bounded, b: Bounded) -> Bounded:
        return self.add(a, Bounded(-b.value, b.error))

    def multiply(self, a: Bounded, b: Bounded) -> Bounded:
        value = a.value * b.value
        if self._counts(np.multiply, a, b):
            return Bounded(np.asarray(value))
        incoming = scaled(a.error, b.value) + scaled(b.error, a.value)
        if a.error is not None and b.error is not None:
            incoming = incoming + scaled(a.error, b.error)
        if not np.isfinite(value).all():  # Infinity times a number of known sign stays certain.
            signed = ~((a.radius > np.abs(a.value)) | (b.radius > np.abs(b.value)))
            incoming = np.where(~np.isfinite(value) & signed, 0.0, incoming)
        return self.result(value, self.units(tolerances.ARITHMETIC) * np.abs(value), incoming)

    def _counts(self, operation: Function, a: Bounded, b: Bounded) -> bool:
        """Arithmetic on small whole numbers is exact. Any error granted to `1 - mask` would be multiplied by 1e9."""
        if a.error is not None or b.error is not None or not (a.value.size and b.value.size):
            return False
        if any(x.value.flat[x.value.size // 2] % 1 for x in (a, b)):
            return False
        limit = 1 / formats.unit_roundoff(self.dtype)
        arrays = a.value, b.value, operation(a.value, b.value)
        return all(((x == np.rint(x)) & (np.abs(x) <= limit)).all() for x in arrays)

    def divide(self, a: Bounded, b: Bounded) -> Bounded:
        value = a.value / b.value
        room = np.abs(b.value) - b.radius
        incoming = (a.radius + scaled(b.error, np.where(np.isfinite(value), value, 0.0))) / room
        incoming = np.where(room > 0, incoming, np.where(b.radius > 0, np.inf, 0.0))
        return self.result(value, self.units(tolerances.ARITHMETIC) * np.abs(value), incoming)

    def reach(self, x: Bounded) -> np.ndarray:
        """How far the argument that a library function works with may be from x."""
        if not self.native:
            return x.radius
        return x.radius + tolerances.ARGUMENT * self.sum_unit * np.where(np.isfinite(x.value), np.abs(x.value), 0.0)

    def smooth(
        self,
        function: Function,
        x: Bounded,
        inner: np.ndarray | float = 0.0,
        domain: tuple[float, float] = (-np.inf, np.inf),
    ) -> Bounded:
        """A library function. `inner` is the size of the terms that cancel in its usual formula."""
        value, reach = function(x.value), self.reach(x)
        own = self.units(tolerances.FUNCTION) * np.abs(value)
        if not self.native and x.error is None:
            return self.result(value, own)
        if self.native:
            own = own + tolerances.FUNCTION * self.sum_unit * inner
        ends = x.value - reach, x.value + reach
        if domain != (-np.inf, np.inf):
            inside = (ends[1] >= domain[0]) & (ends[0] <= domain[1])
            ends = (
                np.where(inside, np.clip(ends[0], *domain), ends[0]),
                np.where(inside, np.clip(ends[1], *domain), ends[1]),
            )
        return self.result(value, own, np.maximum(gap(function(ends[0]), value), gap(function(ends[1]), value)))

    def total(self, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        """The sum over these axes, which are kept with size 1."""
        value = x.value.sum(axes, keepdims=True)
        incoming = 0.0 if x.error is None else x.error.sum(axes, keepdims=True)
        own = self.summation_error(x.value, axes) + self.units(tolerances.ARITHMETIC) * np.abs(value)
        return self.result(value, own, incoming)

    def mean(self, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        total = self.total(x, axes)
        count = np.prod([x.shape[axis] for axis in axes], dtype=np.float64)
        return self.result(total.value / count, 0.0, total.radius / count)

    def summation_error(self, terms: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """What accumulating these terms may lose, in any sensible order, one after the other included."""
        size = np.abs(terms).sum(axes, keepdims=True)
        count = terms.size // max(size.size, 1)
        if not self.native:
            return tolerances.DEFINITION * self.sum_unit * size
        if count <= tolerances.SHORT_SUM:
            return (tolerances.SUM + tolerances.DRIFT * count) * self.sum_unit * size
        rows = np.moveaxis(terms, sorted(a % terms.ndim for a in axes), range(-len(axes), 0)).reshape(-1, count)
        partial = np.cumsum(rows, -1)
        measured = np.abs(np.cumsum(rows, -1, dtype=self.accumulator)[:, -1] - partial[:, -1])
        rounding = self.sum_unit * np.abs(partial)
        alike = np.abs(np.diff(rows, axis=-1)) <= 2 * rounding[:, 1:]
        drift = np.minimum(rounding[:, 1:], np.abs(rows[:, 1:])).sum(-1, where=alike)
        walk = tolerances.RANDOM_WALK * np.sqrt(count) * rounding.max(-1)
        lost = walk + np.maximum(drift, tolerances.MEASURED * np.where(np.isfinite(measured), measured, 0.0))
        return tolerances.SUM * self.sum_unit * size + lost.reshape(size.shape)
