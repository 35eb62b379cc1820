"""Sliding windows over plain arrays, for convolutions and pooling."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_COLUMN_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def slide(self, padded: np.ndarray) -> np.ndarray:
        """A view with the axes (batch, channel, *positions, *kernel)."""
        view = sliding_window_view(padded, self.spans, tuple(range(2, padded.ndim)))  # type: ignore[call-overload]
        return trailing(view, (slice(None, None, step) for step in self.strides + self.dilations))


def trailing(x: np.ndarray, slices: Iterable[slice]) -> np.ndarray:
    """A view with these slices applied to the last axes."""
    index: Any = (..., *slices)
    return x[index]


def pad(x: np.ndarray, pads: Sequence[tuple[int, int]], fill: float = 0) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill) if np.any(pads) else x


def window_of(given: Mapping[str, Any], kernel: Sequence[int], sizes: Sequence[int]) -> Window:
    rank = len(kernel)
    strides, dilations = (tuple(given.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads, automatic = given.get("pads", [0, 0] * rank), given.get("auto_pad", "NOTSET")
    pairs = [(0, 0) if automatic == "VALID" else (pads[axis], pads[rank + axis]) for axis in range(rank)]
    if automatic.startswith("SAME"):
        for axis, (n, k, s, d) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
            total = max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0)
            less, more = total // 2, total - total // 2
            pairs[axis] = (less, more) if automatic == "SAME_UPPER" else (more, less)
    return Window(tuple(kernel), strides, dilations, tuple(pairs))


def convolve(x: np.ndarray, w: np.ndarray, window: Window, groups: int) -> np.ndarray:
    rank = len(window.kernel)
    view = window.slide(pad(x, window.pads))
    positions = view.shape[2 : 2 + rank]
    view = np.moveaxis(view, range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))
    filters = w.reshape(groups, len(w) // groups, -1)
    y = np.empty((len(x), len(w), *positions), np.result_type(x, w))
    per_row = x.shape[1] * prod(window.kernel) * prod(positions[1:])
    rows = max(_COLUMN_ELEMENTS // per_row, 1)
    items = max(rows // positions[0], 1)
    for item in range(0, len(x), items):
        for row in range(0, positions[0], rows):
            block = view[(slice(item, item + items), *[slice(None)] * (1 + rank), slice(row, row + rows))]
            columns = np.ascontiguousarray(block).reshape(len(block), groups, filters.shape[2], -1)
            y[item : item + items, :, row : row + rows] = (filters @ columns).reshape(
                len(block), len(w), -1, *positions[1:]
            )
    return y


def convolve_transposed(x: np.ndarray, w: np.ndarray, window: Window, groups: int, extra: Sequence[int]) -> np.ndarray:
    sizes, channels = x.shape[2:], w.shape[1] * groups
    full = [(n - 1) * s + span + e for n, s, span, e in zip(sizes, window.strides, window.spans, extra, strict=True)]
    y = np.zeros((len(x), channels, *full), np.result_type(x, w))
    grouped = np.ascontiguousarray(x).reshape(len(x), groups, -1, prod(sizes))
    for offset in np.ndindex(*window.kernel):
        taps = np.ascontiguousarray(w[(..., *offset)].reshape(groups, -1, w.shape[1]).swapaxes(1, 2))
        steps = zip(offset, window.dilations, sizes, window.strides, strict=True)
        target = [slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in steps]
        trailing(y, target)[...] += (taps @ grouped).reshape(len(x), channels, *sizes)
    return trailing(y, (slice(left, n - right) for n, (left, right) in zip(full, window.pads, strict=True)))
