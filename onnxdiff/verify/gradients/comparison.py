"""The one measure for the gradients of whole passes: a model's own, a capture's, a job's or a trial's.

Such gradients were taken at each side's own values, so no element has a bound. Each tensor is measured as a whole.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from onnxdiff.core.arrays import gap, real, relative_gap, rms
from onnxdiff.match.transfer import TransferredWeights
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.model_pair import ModelPair

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Widest:
    """The tensor whose two gradients are furthest apart."""

    name: str
    relative: float
    largest: float
    scale: float


def gradient_gaps(keys: Collection[K], both: Callable[[K], tuple[np.ndarray, np.ndarray]]) -> dict[K, float]:
    """Each gap relative to its gradient's size. A very small gradient may be pure rounding, and has a floor.

    `both` gives A's and B's array for a key, so that they need not all be in memory at once.
    """
    floor = tolerances.FAINT * max((rms(both(key)[1]) for key in keys), default=0.0)
    return {key: relative_gap(*both(key), floor) for key in keys}


def gradient_limit(gradients: Iterable[np.ndarray], drift: float = 0.0) -> float:
    """The gap that rounding explains, where the two forward passes were `drift` apart."""
    carried = min(tolerances.UNJUDGED_GAIN * drift, tolerances.UPDATES_ALIKE)
    return max(tolerances.VISIBLE, tolerances.GRADIENT_SCREEN * formats.unit_of(list(gradients)), carried)


def gaps_by_name(a: Arrays, b: Arrays) -> dict[str, float]:
    return gradient_gaps(sorted(a.keys() & b.keys()), lambda name: (a[name], b[name]))


def widest(a: Arrays, b: Arrays, gaps: Mapping[str, float]) -> Widest | None:
    """None if rounding explains every gap."""
    name = max(gaps, key=gaps.__getitem__, default=None)
    if name is None or gaps[name] <= gradient_limit([a[name]]):
        return None
    x, y = real(a[name]), real(b[name])
    return Widest(name, gaps[name], float(gap(x, y).max()), float(np.abs(y).max()))


def pieces(pair: WeightPair, a: Arrays, b: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Both sides' arrays for a pair of weights, arranged as in A. One that is missing is zero."""
    assert pair.layout is not None
    zero = np.zeros(pair.layout.shape)
    x = pair.a.piece.read(a) if pair.a.piece.parameter in a else zero
    return real(x), real(pair.layout.to_a(pair.b.piece.read(b)) if pair.b.piece.parameter in b else zero)


def as_in_a(models: ModelPair, arrays: Arrays, base: Arrays | None = None) -> Arrays:
    """Each is made when it is asked for. Elements with no partner in `arrays` come from `base`, or are zero."""
    a, b = models.sides["a"].capture, models.sides["b"].capture
    pairs = [pair for pair in models.weights if pair.layout and pair.b.piece.parameter in arrays]
    values = {name: a.values[name] for name in (pair.a.piece.parameter for pair in pairs)}
    zeros = {name: np.broadcast_to(np.zeros((), value.dtype), value.shape) for name, value in values.items()}
    return TransferredWeights(pairs, replace(a, tensors=base or zeros), replace(b, tensors=arrays))
