"""Whether a mutant differs from its original, by their native outputs in float64."""

from collections.abc import Sequence

import numpy as np

EQUAL, DIFFERENT = 1e-11, 1e-6
"""Float64 gaps, relative to the outputs' size. One between the two is lost in float32, so either verdict is right."""


def gap(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float:
    return float(max(np.abs(x - y).max() / (np.abs(x).max() or 1) for x, y in zip(before, after, strict=True)))


def truth_of(measured: float) -> str:
    if measured <= EQUAL:
        return "equal"
    return "slight" if measured < DIFFERENT else "different"
