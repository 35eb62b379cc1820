"""Recognise a weight or an input that is just the other side's in a narrower dtype."""

import numpy as np

from onnxdiff.core.arrays import is_float, same_values


def recast_type(a: np.ndarray, b: np.ndarray) -> np.dtype | None:
    """The dtype of the one that is just the other in a narrower dtype, if either is."""
    if a.dtype == b.dtype or a.shape != b.shape or not (is_float(a.dtype) and is_float(b.dtype)):
        return None
    narrow, wide = sorted((a, b), key=lambda array: array.itemsize)
    with np.errstate(over="ignore"):
        rounded = wide.astype(narrow.dtype)
    in_range = np.array_equal(np.isfinite(rounded), np.isfinite(wide))
    return narrow.dtype if in_range and same_values(narrow, rounded) else None
