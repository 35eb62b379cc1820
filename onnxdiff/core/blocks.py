"""Walk large arrays in blocks that fit a core's cache, so that a formula's temporaries cost no memory traffic."""

from collections.abc import Iterator

import numpy as np

_ELEMENTS = 1 << 15


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Flat, corresponding parts of arrays of one shape."""
    flat = [np.ravel(array) for array in arrays]
    for start in range(0, flat[0].size, _ELEMENTS):
        yield tuple(array[start : start + _ELEMENTS] for array in flat)


def equal(first: np.ndarray, second: np.ndarray) -> bool:
    """`numpy.array_equal`, which stops at the first block that differs."""
    return first.shape == second.shape and all((a == b).all() for a, b in blocks(first, second))
