"""Say from their values how two versions of an image or a signal differ."""

import numpy as np
import scipy  # It loads a submodule at its first use. These two take over a second.

from onnxdiff.core.arrays import real, rms

_CHANNELS = (3, 4)
_SMALLEST_PICTURE = 8
_EQUAL = 1e-3
"""Of the values' spread: what is left of a difference once it has been named."""
_ALIKE = 0.8
"""The correlation of two blurred images that show the same."""


def resemblance(a: np.ndarray, b: np.ndarray, port: str) -> tuple[str, str] | None:
    """What `a` is, compared with `b`, and what to do about it. None where it is none of the usual things."""
    x, y = _planes(a), _planes(b)
    if len(x) != len(y) or not (np.isfinite(x).all() and np.isfinite(y).all() and x.std() and y.std()):
        return None
    if x.shape == y.shape and (found := _recoloured(x, y, port) or _mirrored(x, y, port)):
        return found
    return _moved(x, y, port) or _resized(x, y, port)


def _planes(array: np.ndarray) -> np.ndarray:
    """As [channel, sample, height, width]."""
    values = np.atleast_2d(real(array).squeeze())
    # Three channels are likelier than three samples, and they stand last or third from last.
    axes = [axis for axis in (-3, -1) if values.ndim > 2 and values.shape[axis] in _CHANNELS]
    values = np.moveaxis(values, axes[0], 0) if axes else values[None]
    return values.reshape(len(values), -1, *values.shape[-2:])


def _recoloured(x: np.ndarray, y: np.ndarray, port: str) -> tuple[str, str] | None:
    for reverse in (False, True):
        own, other = x.reshape(len(x), -1), y.reshape(len(y), -1)[:: -1 if reverse else 1]
        centred = other - other.mean(1, keepdims=True)
        factors = (centred * own).sum(1) / np.maximum((centred**2).sum(1), np.finfo(float).tiny)
        offsets = own.mean(1) - factors * other.mean(1)
        if rms(own - factors[:, None] * other - offsets[:, None]) > _EQUAL * own.std(1).mean():
            continue
        # Channels that were reversed before they were normalised have each other's scale, and those cancel.
        scaled = not np.allclose(factors.prod() if reverse else factors, 1, atol=_EQUAL)
        if reverse:
            also = f" Its scale differs too, by the factors {_shown(factors)}." if scaled else ""
            message = f"{port} has the channels in reverse order, as BGR is to RGB.{also}"
            return message, "Reverse the channels before normalising. OpenCV reads BGR, and PIL reads RGB."
        shifted = bool((np.abs(offsets) > _EQUAL * own.std(1)).any())
        if scaled:
            also = f", and another mean: {_shown(offsets)} is added" if shifted else ""
            message = f"{port} has another scale, {_shown(factors)} times the other side's{also}."
            return message, "Compare the division by 255, the mean and the standard deviation."
        if shifted:
            return f"{port} has another mean: {_shown(offsets)} is added.", "Subtract the same mean on both sides."
    return None


def _mirrored(x: np.ndarray, y: np.ndarray, port: str) -> tuple[str, str] | None:
    forms = {"flipped left to right": y[..., ::-1], "upside down": y[..., ::-1, :], "transposed": y.swapaxes(2, 3)}
    for what, form in forms.items():
        if form.shape == x.shape and rms(x - form) <= _EQUAL * y.std():
            return f"{port} has the image {what}.", "Check the order and the direction of its axes."
    return None


def _moved(x: np.ndarray, y: np.ndarray, port: str) -> tuple[str, str] | None:
    """The offset with the least mean squared gap where the two overlap, if they are equal there."""
    own, other = x[0, 0], y[0, 0]

    def sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return scipy.signal.correlate(second, first, method="fft")

    ones, other_ones = np.ones_like(own), np.ones_like(other)
    overlap = sums(ones, other_ones)
    squares = sums(own**2, other_ones) + sums(ones, other**2) - 2 * sums(own, other)
    gaps = np.where(overlap > min(own.size, other.size) / 3, squares / np.maximum(overlap, 1), np.inf)
    rows, columns = (
        int(n - size + 1) for n, size in zip(np.unravel_index(gaps.argmin(), gaps.shape), own.shape, strict=True)
    )
    first, second = x[..., max(-rows, 0) :, max(-columns, 0) :], y[..., max(rows, 0) :, max(columns, 0) :]
    height, width = np.minimum(first.shape[2:], second.shape[2:])
    first, second = first[..., :height, :width], second[..., :height, :width]
    if (
        not second.std()
        or rms(first - second) > _EQUAL * second.std()
        or (x.shape == y.shape and not (rows or columns))
    ):
        return None
    where = f"its position [0, 0] is the other side's [{rows}, {columns}]"
    if x.shape == y.shape:
        return f"{port} has the same values with a shift: {where}.", "Compare where each side crops or pads."
    sizes = f"{list(own.shape)} against {list(other.shape)}"
    return f"{port} has another crop or padding, {sizes}: {where}.", "Crop and pad alike on both sides."


def _resized(x: np.ndarray, y: np.ndarray, port: str) -> tuple[str, str] | None:
    """Two ways to resize differ in the fine detail, and blurring removes most of that."""
    if x.shape[1] != y.shape[1] or min(*x.shape[2:], *y.shape[2:]) < _SMALLEST_PICTURE:
        return None
    fitted = scipy.ndimage.zoom(x, np.divide(y.shape, x.shape), order=1, mode="nearest", grid_mode=True)
    own, other = (scipy.ndimage.gaussian_filter(each, (0, 0, 2, 2)) for each in (fitted, y))
    centred = [(each - each.mean((2, 3), keepdims=True)).ravel() for each in (own, other)]
    in_detail = x.shape != y.shape or rms(own - other) < rms(x - y) / 2
    if not (in_detail and all(map(np.any, centred)) and np.corrcoef(centred)[0, 1] > _ALIKE):
        return None
    sizes = "" if x.shape == y.shape else f", to {list(x.shape[2:])} against {list(y.shape[2:])}"
    return (
        f"{port} has the same picture with other fine detail, as another resize gives{sizes}.",
        "Use the same size, interpolation and antialiasing. PIL antialiases when it shrinks, and OpenCV does not.",
    )


def _shown(numbers: np.ndarray) -> str:
    shown = [f"{number:.4g}" for number in numbers]
    return shown[0] if len(set(shown)) == 1 else f"[{', '.join(shown)}]"
