"""Tell bfloat16 from integers. Paddle hands NumPy its bfloat16 as uint16, and the file does not say so."""

import ml_dtypes
import numpy as np

_SAMPLE = 1 << 16
_USUAL = (1e-12, 1e5)
"""The sizes of weights and activations. As integers these are 11,149 to 18,371, and the same plus 32,768."""
_MASKED = 1e38
_SHARE = 0.75
"""Evenly drawn ids or pixels give 0.22 over the whole range, and at most 0.39 over a part that starts at 0."""


def holds_bfloat16(array: np.ndarray) -> bool:
    """Whether it is uint16 whose bits, read as bfloat16, are numbers of a usual size. Zeros count for neither."""
    if array.dtype != np.uint16:
        return False
    sample = array.flat[:: array.size // _SAMPLE | 1]
    sizes = np.abs(sample.view(ml_dtypes.bfloat16).astype(np.float32))
    usual = ((sizes > _USUAL[0]) & (sizes < _USUAL[1])) | (sizes > _MASKED)
    return bool(usual.sum() > _SHARE * np.count_nonzero(sizes))


def as_meant(array: np.ndarray) -> np.ndarray:
    """The array as bfloat16 if it holds that, and else unchanged."""
    return array.view(ml_dtypes.bfloat16) if holds_bfloat16(array) else array
