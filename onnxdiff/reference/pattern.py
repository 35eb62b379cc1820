"""Put into words where two tensors differ."""

import numpy as np

from onnxdiff.core.arrays import gap

_FEWEST_FOR_A_PATTERN = 3
_WIDEST_BORDER = 3


def describe_difference(a: np.ndarray, b: np.ndarray, outside: np.ndarray) -> str:
    """A sentence on the elements marked `outside`, of which there is at least one."""
    distance = np.where(outside, gap(a, b), -1.0)
    index = np.unravel_index(distance.argmax(), distance.shape)
    pair = _pair(a[index].item(), b[index].item())
    if outside.size == 1:
        return f"The value differs: {pair}."
    start, position = _how_many(outside) + _where(outside), [int(i) for i in index]
    if np.isfinite(distance[index]):
        return f"{start}; the largest gap is {distance[index]:.3g} ({pair}) at {position}."
    lone = np.count_nonzero(np.isnan(a) != np.isnan(b))
    kind, count = ("NaN", lone) if lone else ("infinite", np.count_nonzero(np.isinf(distance)))
    return f"{start}; {count:,} {'is' if count == 1 else 'are'} {kind} on one side only, such as {pair} at {position}."


def _pair(a: complex, b: complex) -> str:
    """Both numbers, with enough digits to tell them apart."""
    if isinstance(a, int) and isinstance(b, int):
        return f"{a} against {b}"
    digits = next((n for n in range(3, 17) if not abs(a - b) < max(abs(a), abs(b)) * 10.0 ** (2 - n)), 17)
    return f"{a:.{digits}g} against {b:.{digits}g}".replace("nan", "NaN")


def _how_many(outside: np.ndarray) -> str:
    count = np.count_nonzero(outside)
    if count == outside.size:
        return "All elements differ"
    if count < 10 or count < outside.size / 100:
        return f"{count:,} of {outside.size:,} elements {'differs' if count == 1 else 'differ'}"
    return f"{min(count / outside.size, 0.99):.0%} of the elements differ"


def _where(outside: np.ndarray) -> str:
    if np.count_nonzero(outside) < _FEWEST_FOR_A_PATTERN or outside.ndim < 2:
        return ""
    for axis, length in enumerate(outside.shape):
        (hit,) = np.nonzero(outside.any(tuple(other for other in range(outside.ndim) if other != axis)))
        if length > 1 and len(hit) == 1:
            return f", all at index {hit[0]} of axis {axis}"
    for width in range(1, _WIDEST_BORDER + 1):
        spatial = outside.shape[2:]
        if spatial and min(spatial) > 3 * width - 1:
            interior = outside[(slice(None),) * 2 + (slice(width, -width),) * len(spatial)]
            # So few elements could all miss a small interior by chance.
            if not interior.any() and outside.mean() * interior.size >= _FEWEST_FOR_A_PATTERN:
                return ", all on the border" if width == 1 else f", all within {width} of the border"
    return ""
