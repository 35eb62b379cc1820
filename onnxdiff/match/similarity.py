"""Whether two arrays hold roughly the same numbers.

This only proposes pairs, so it is loose and looks at a sample. The judge checks every element against a real bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.layout import Layout

_SAMPLE = 1024
_NEAR = 3e-3  # above TF32's error, far below what two different operations give
_NEAR_IN_16_BITS = 3e-2
_FILL = -1e3
_CLEARLY_NEARER = 4
SAME = 1e-5  # float32 noise: a distance below this does not tell two candidates apart


@dataclass(frozen=True)
class Similarity:
    layout: Layout
    distance: float
    rivals: tuple[Layout, ...] = ()
    """Other layouts that fit about as well, as they do when all tokens have become nearly equal."""


def magnitude(array: np.ndarray) -> float:
    """A summary that no layout changes."""
    with np.errstate(all="ignore"):
        sizes = np.abs(array if array.dtype == np.float32 else real(array))
        total = float(sizes.sum())
        if not np.isfinite(total):
            total = float(sizes.sum(where=np.isfinite(sizes), dtype=np.float64))
    return total / max(array.size, 1)


def is_uniform(array: np.ndarray) -> bool:
    """An array of one repeated value equals many others, so being equal proves nothing."""
    sample = real(array.reshape(-1)[_positions(array.size)])
    return len(np.unique(sample)) <= 1


def nearest(a: np.ndarray, b: np.ndarray, layouts: Iterable[Layout]) -> Similarity | None:
    positions = _positions(a.size)
    sample = real(a.reshape(-1)[positions])
    scale = cache(partial(_scale, sample))

    def under(layout: Layout) -> Similarity:
        other = real(layout.pick(b, positions))
        return Similarity(layout, 0.0 if np.array_equal(sample, other) else _distance(sample, other, scale()))

    ranked = sorted(map(under, layouts), key=lambda similarity: similarity.distance)
    if not ranked:
        return None
    limit = max(_CLEARLY_NEARER * ranked[0].distance, SAME)
    return replace(ranked[0], rivals=tuple(other.layout for other in ranked[1:] if other.distance <= limit))


def near(a: np.ndarray, b: np.ndarray, layouts: Iterable[Layout]) -> Similarity | None:
    """The layout under which the two are about equal, if there is one."""
    best = nearest(a, b, layouts) if a.size == b.size else None
    coarse = any(array.dtype.name in ("float16", "bfloat16") for array in (a, b))
    return best if best and best.distance <= (_NEAR_IN_16_BITS if coarse else _NEAR) else None


@lru_cache(maxsize=256)
def _positions(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SAMPLE else np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE))


def _scale(sample: np.ndarray) -> np.ndarray:
    """What a gap is measured against: neither a large offset nor a few huge values may dwarf the rest."""
    finite = sample[np.isfinite(sample)]
    # Beside a mask's fill value, masked scores would equal the mask itself.
    finite = finite[finite > 0.99 * finite.min()] if finite.min(initial=0) < _FILL else finite
    sizes = np.nan_to_num(np.abs(sample), posinf=0)
    if not finite.any():
        return 1e-2 * sizes
    spread = np.abs(finite - finite.mean()).mean()
    return np.minimum(spread, sizes + np.median(np.abs(finite[finite != 0]))) + 1e-2 * sizes


def _distance(a: np.ndarray, b: np.ndarray, scale: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        gaps = np.fmin(np.abs(a - b) / scale, 1)
    gaps[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return float(gaps.mean()) if gaps.size else 0.0
