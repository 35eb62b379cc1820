"""Ask about a stored tensor where it lies, so that a large weight need not be copied out of its model."""

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar

import numpy as np
import xxhash

from onnxdiff.core.arrays import bytes_of, same_bits, same_values
from onnxdiff.core.layout import Layout, Shape

Found = TypeVar("Found")
_BLOCK_BYTES = 8 << 20
_HEAD = 64
_STRIP = 64


@dataclass(frozen=True)
class Held:
    """What is known of a tensor that stays in its model. `results` keeps what has been computed from it."""

    shape: Shape
    dtype: str
    compute: Callable[[Callable[[np.ndarray], Any]], Any]
    """Applies a function to it in the process that owns it."""
    results: dict[Any, Any]


class Viewable(Mapping[str, np.ndarray]):
    @abstractmethod
    def view(self, name: str) -> "View": ...


@dataclass(frozen=True)
class _Arranged:
    """A function of a tensor in another arrangement. It can be sent to a worker, and is a key to its result."""

    function: Callable[..., Any]
    layouts: tuple[Layout, ...]
    arguments: tuple[Any, ...] = ()

    def __call__(self, array: np.ndarray) -> Any:
        for layout in self.layouts:
            array = layout.to_a(array)
        return self.function(array, *self.arguments)


@dataclass(frozen=True)
class View:
    """An array, or a tensor that stays in its model, in some arrangement."""

    source: np.ndarray | Held
    layouts: tuple[Layout, ...] = ()

    @property
    def is_held(self) -> bool:
        return isinstance(self.source, Held)

    @property
    def shape(self) -> Shape:
        return self.layouts[-1].shape if self.layouts else self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.dtype)

    @property
    def T(self) -> "View":
        flip = Layout.transposing(self.shape, tuple(reversed(range(len(self.shape)))))
        undone = self.layouts and self.layouts[-1] == Layout.transposing(flip.shape, flip.axes)
        if undone and (shorter := replace(self, layouts=self.layouts[:-1])).shape == flip.shape:
            return shorter
        return self.arranged(flip)

    def arranged(self, layout: Layout) -> "View":
        idle = layout.keeps_order and layout.shape == self.shape
        return self if idle else replace(self, layouts=(*self.layouts, layout))

    def computed(self, function: Callable[[np.ndarray], Found]) -> Found:
        """A small result of a module-level function."""
        job, results = _Arranged(function, self.layouts), self.source.results if isinstance(self.source, Held) else {}
        if job not in results:
            results[job] = self.applied(function)
        return results[job]

    def applied(self, function: Callable[..., Found], *arguments: Any) -> Found:
        """The same, with further arguments, and not kept."""
        job = _Arranged(function, self.layouts, arguments)
        return self.source.compute(job) if isinstance(self.source, Held) else job(self.source)

    def read(self) -> np.ndarray:
        if not isinstance(self.source, Held):
            return self.computed(np.asarray)
        array = np.empty(self.shape, self.dtype)
        for start, block in self.blocks():
            array[start : start + len(block)] = block
        return array

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Its rows, some at a time, each with the index of the first."""
        hasher = xxhash.xxh3_128()
        for start, stop in _row_ranges(self.shape, self.dtype):
            block = self.applied(_rows, start, stop)
            hasher.update(bytes_of(block).data)
            yield start, block
        if isinstance(self.source, Held):
            self.source.results[_Arranged(digest, self.layouts)] = hasher.digest()

    def has_bits_of(self, other: "View") -> bool:
        if not (self.is_held or other.is_held):
            return same_bits(self.read(), other.read())
        alike = (self.shape, self.dtype) == (other.shape, other.dtype) and self._starts_like(other)
        return alike and self.computed(digest) == other.computed(digest)

    def has_values_of(self, other: "View") -> bool:
        if not (self.is_held or other.is_held):
            return same_values(self.read(), other.read())
        if self.shape != other.shape or not self._starts_like(other):
            return False
        if self.has_bits_of(other):
            return True
        wide = max(self, other, key=lambda each: each.dtype.itemsize)
        return all(
            same_values(self.applied(_rows, start, stop), other.applied(_rows, start, stop))
            for start, stop in _row_ranges(wide.shape, wide.dtype)
        )

    def _starts_like(self, other: "View") -> bool:
        return same_values(self.computed(_head), other.computed(_head))


def view_of(tensors: Mapping[str, np.ndarray], name: str) -> View:
    if isinstance(tensors, ChainMap):
        return view_of(next(each for each in tensors.maps if name in each), name)
    return tensors.view(name) if isinstance(tensors, Viewable) else View(np.asarray(tensors[name]))


def unread(tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray | View:
    """For `Evaluator.plain`: a tensor that stays in its model is not fetched."""
    return view if (view := view_of(tensors, name)).is_held else view.read()


def read(operand: np.ndarray | View) -> np.ndarray:
    return operand.read() if isinstance(operand, View) else operand


def digest(array: np.ndarray) -> bytes:
    hasher = xxhash.xxh3_128()
    for start, stop in _row_ranges(array.shape, array.dtype):
        hasher.update(bytes_of(_rows(array, start, stop)).data)
    return hasher.digest()


def _head(array: np.ndarray) -> np.ndarray:
    return array.flat[:_HEAD]


def _row_ranges(shape: Shape, dtype: np.dtype) -> Iterator[tuple[int, int]]:
    step = max(1, _BLOCK_BYTES // (prod(shape[1:]) * dtype.itemsize))
    return ((start, start + step) for start in range(0, shape[0], step))


def _rows(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    rows = array[start:stop]
    if rows.ndim != 2 or rows.strides[1] == rows.itemsize:
        return np.ascontiguousarray(rows)
    # NumPy copies a transposed matrix row by row, and misses the cache at every element.
    copy = np.empty(rows.shape, rows.dtype)
    for column in range(0, rows.shape[1], _STRIP):
        copy[:, column : column + _STRIP] = rows[:, column : column + _STRIP]
    return copy
