"""A layout between the sides that follows its array when that is cropped."""

from dataclasses import dataclass
from math import prod

import numpy as np

from onnxdiff.core.layout import Layout, Shape, squeezed
from onnxdiff.errors import NotEvaluable


@dataclass(frozen=True)
class Arrangement:
    """Turns B's array into A's."""

    layout: Layout
    recorded: Shape
    """The shape of B's array that the layout was found for."""

    @staticmethod
    def of(layout: Layout, recorded: Shape) -> "Arrangement | None":
        """None where there is nothing to do, or where the layout cannot be of this array."""
        if prod(layout.via) != prod(recorded) or (layout.keeps_order and layout.shape == recorded):
            return None
        return Arrangement(_as_transposition(layout, recorded) or layout, recorded)

    def fitted(self, shape: Shape) -> Layout:
        layout = self.layout
        via = rescaled(self.recorded, shape, layout.via)
        before, after = (tuple(sizes[axis] for axis in layout.axes) for sizes in (layout.via, via))
        return Layout(via, layout.axes, rescaled(before, after, layout.shape))

    def source(self, shape: Shape) -> str:
        """The NumPy methods that do it to an array of this shape."""
        layout, text = self.fitted(shape), ""
        if not layout.keeps_order or (layout.via == shape and layout == Layout.transposing(shape, layout.axes)):
            text = "" if layout.via == shape else f".reshape({layout.via})"
            text += ".T" if layout.axes == (1, 0) else f".transpose({', '.join(map(str, layout.axes))})"
            shape = tuple(layout.via[axis] for axis in layout.axes)
        return text if layout.shape == shape else f"{text}.reshape({layout.shape})"


def arranged(array: np.ndarray, arrangement: Arrangement | None) -> np.ndarray:
    return arrangement.fitted(array.shape).to_a(array) if arrangement else array


def rescaled(before: Shape, after: Shape, reshaped: Shape) -> Shape:
    """What becomes of a reshape of `before` when that is cropped to `after`.

    >>> rescaled((2, 8, 6), (1, 8, 3), (2, 2, 4, 6))
    (1, 2, 4, 3)
    """
    if len(before) != len(after):
        raise NotEvaluable("the number of axes has changed")
    if before == reshaped:
        return after
    sizes = list(reshaped)
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new:
            outer = prod(before[:axis])
            home = next((each for each in range(len(sizes)) if prod(reshaped[: each + 1]) > outer), None)
            if home is None or not old or sizes[home] * new % old or (new > 1 and sizes[home] * new == old):
                raise NotEvaluable("the cropped axis does not survive a reshape")
            sizes[home] = sizes[home] * new // old
    return tuple(sizes)


def _as_transposition(layout: Layout, shape: Shape) -> Layout | None:
    """The same layout without its reshapes, if these only drop and restore axes of size 1."""
    moved = [axis for axis in layout.axes if layout.via[axis] != 1]
    fits = squeezed(layout.via) == squeezed(shape) and tuple(layout.via[a] for a in moved) == squeezed(layout.shape)
    if not fits or len(shape) != len(layout.shape):
        return None
    own = dict(zip(sorted(moved), (axis for axis, size in enumerate(shape) if size != 1), strict=True))
    long, units = (own[axis] for axis in moved), (axis for axis, size in enumerate(shape) if size == 1)
    return Layout.transposing(shape, tuple(next(units if size == 1 else long) for size in layout.shape))
