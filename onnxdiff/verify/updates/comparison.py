"""The one measure for two updates of a weight: their gap, beyond what storing the weight rounds."""

import numpy as np

from onnxdiff.core.arrays import gap, rms
from onnxdiff.reference import tolerances


def storing_error(weight: np.ndarray, unit: float, steps: int = 1) -> np.ndarray:
    """How far rounding may move each element in so many steps. The errors add up as a random walk."""
    return np.asarray(tolerances.WEIGHT * unit * steps**0.5 * np.abs(weight))


def update_gap(a: np.ndarray, b: np.ndarray, allowed: np.ndarray) -> float:
    """For two changes of one weight: how far they are apart beyond `allowed`, relative to the larger."""
    distance = gap(a, b)
    if not np.isfinite(distance).all():
        return np.inf
    return rms(np.maximum(distance - np.nan_to_num(allowed), 0.0)) / (max(rms(a), rms(b)) or 1.0)
