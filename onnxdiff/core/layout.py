"""How the elements of a value in B are arranged in its counterpart in A."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice, permutations
from math import prod
from operator import mul

import numpy as np

Shape = tuple[int, ...]

_MOST_PERMUTATIONS = 720  # every order of six axes


@dataclass(frozen=True)
class Layout:
    """A's array is `b.reshape(via).transpose(axes).reshape(shape)`."""

    via: Shape
    axes: Shape
    shape: Shape

    @staticmethod
    def flat(shape: Shape) -> "Layout":
        """The same order of elements, in this shape."""
        return Layout(shape, tuple(range(len(shape))), shape)

    @staticmethod
    def transposing(shape_b: Shape, axes: Shape) -> "Layout":
        return Layout(shape_b, axes, tuple(shape_b[axis] for axis in axes))

    @property
    def keeps_order(self) -> bool:
        moved = [axis for axis in self.axes if self.via[axis] != 1]
        return moved == sorted(moved)

    def to_a(self, b: np.ndarray) -> np.ndarray:
        return b.reshape(self.via).transpose(self.axes).reshape(self.shape)

    def to_b(self, a: np.ndarray, shape_b: Shape) -> np.ndarray:
        return a.reshape([self.via[axis] for axis in self.axes]).transpose(np.argsort(self.axes)).reshape(shape_b)

    def pick(self, b: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`to_a(b).flat[positions]`, without the copy."""
        view = np.atleast_1d(b.reshape(self.via).transpose(self.axes))
        return view[np.unravel_index(positions, view.shape)]


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@lru_cache(maxsize=1024)
def possible_layouts(shape_a: Shape, shape_b: Shape) -> tuple[Layout, ...]:
    """Every reordering of one side's axes, for shapes of one size. The plain order comes first."""
    return tuple(_reorderings(shape_a, shape_b))


def _reorderings(shape_a: Shape, shape_b: Shape) -> Iterator[Layout]:
    yield Layout.flat(shape_a)
    long_a, long_b = squeezed(shape_a), squeezed(shape_b)
    for axes in islice(permutations(range(len(long_b))), 1, _MOST_PERMUTATIONS):
        layout = Layout(long_b, axes, shape_a)
        if _regroups(tuple(long_b[axis] for axis in axes), long_a):
            yield layout
    if sorted(long_a) != sorted(long_b):
        for axes in islice(permutations(range(len(long_a))), 1, _MOST_PERMUTATIONS):
            via = tuple(long_a[axis] for axis in axes)
            if _regroups(via, long_b):
                yield Layout(via, tuple(map(int, np.argsort(axes))), shape_a)


def natural_layouts(shape_a: Shape, shape_b: Shape) -> list[Layout]:
    """The layouts that the shapes alone suggest: none for shapes that do not fit, the plain one for equal shapes."""
    if prod(shape_a) != prod(shape_b):
        return []
    if squeezed(shape_a) == squeezed(shape_b):
        return [Layout.flat(shape_a)]
    plain, *others = possible_layouts(shape_a, shape_b)
    return [plain, *others] if _regroups(shape_a, shape_b) else others


def _regroups(first: Shape, second: Shape) -> bool:
    """Whether one shape only merges neighbouring axes of the other."""
    cuts_first, cuts_second = {1, *accumulate(first, mul)}, {1, *accumulate(second, mul)}
    return cuts_first <= cuts_second or cuts_second <= cuts_first


def dense_strides(shape: Shape) -> Shape:
    """In elements, of a tensor in C order."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
