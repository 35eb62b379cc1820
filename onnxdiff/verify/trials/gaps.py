"""How far two runs of a trial are apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, relative_gap, rms
from onnxdiff.core.draws import FILL
from onnxdiff.core.mode import READ
from onnxdiff.core.report import SIDES, Both
from onnxdiff.core.trial import Arrays, TrialRun
from onnxdiff.match.weights import WeightPair
from onnxdiff.verify.model_pair import ModelPair

_NOISE = 1e-4
"""Of the largest gradient. Some are zero but for rounding, as is that of a bias before a normalisation."""


@dataclass(frozen=True)
class Paths(Both[str]):
    """Of one output, in each side's result."""

    a: str
    b: str

    def of_call(self, number: int) -> "Paths":
        return Paths(*(f"{number}.{path}".rstrip(".") for path in self))


def compared_paths(models: ModelPair) -> list[Paths]:
    """Without a cache whose axes stand in another order on each side. A second call reads that."""
    outputs = models.sides["b"].capture.outputs
    in_b = {value: path for path, value in outputs.items()}
    return [
        Paths(pair.path, pair.path if outputs.get(pair.path) == pair.b else in_b[end.b.output])
        for pair, end in models.ends()
        if not pair.path.startswith(READ) and end.layout.keeps_order and end.b.output in in_b
    ]


def array_gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest gap, each against its element's size plus the array's. A fill is no part of that size."""
    if a.shape != b.shape and not a.size == b.size == 1:
        return np.inf
    x, y = real(a).ravel(), real(b).ravel()
    if x.size != y.size:
        return np.inf
    with np.errstate(all="ignore"):
        sizes = np.where(np.isfinite(y), np.abs(y), 0)
        ordinary = sizes[y > FILL]
        scale = rms(ordinary if ordinary.any() else sizes) or 1.0
        return float(np.nan_to_num(gap(x, y) / (sizes + scale), nan=np.inf, posinf=np.inf).max(initial=0))


def output_gap(a: Arrays, b: Arrays, paths: Iterable[Paths]) -> float:
    def one(each: Paths) -> float:
        if each.a in a and each.b in b:
            return array_gap(a[each.a], b[each.b])
        return np.inf if each.a in a or each.b in b else 0.0

    return max(map(one, paths), default=0.0)


def recorded_gap(models: ModelPair, paths: Iterable[Paths]) -> float:
    captures = (models.sides[side].capture for side in SIDES)
    a, b = ({path: each.tensors[name] for path, name in each.outputs.items()} for each in captures)
    return output_gap(a, b, paths)


def gradient_gap(a: TrialRun, b: TrialRun, weights: Sequence[WeightPair]) -> float:
    """The worst of any parameter, against its own size."""
    floor, gaps = _floor(b), [0.0]
    for pair in weights:
        own, other = (
            x.piece.read(run.gradients) if x.piece.parameter in run.gradients else None
            for x, run in zip(pair, (a, b), strict=True)
        )
        if own is not None and other is not None and pair.layout:
            gaps.append(relative_gap(own, pair.layout.to_a(other), floor))
        elif (lone := other if own is None else own) is not None and pair.layout:
            gaps.append(relative_gap(lone, np.zeros_like(lone), floor))  # No gradient reaches the other side's.
    return max(gaps)


def own_gradient_gap(first: TrialRun, second: TrialRun) -> float:
    """The same, for two runs of one model."""
    floor, names = _floor(second), first.gradients.keys() & second.gradients.keys()
    return max((relative_gap(first.gradients[name], second.gradients[name], floor) for name in names), default=0.0)


def _floor(run: TrialRun) -> float:
    return _NOISE * max((rms(x if is_float(x.dtype) else real(x)) for x in run.gradients.values()), default=0.0)


def has_nan(*arrays: np.ndarray) -> bool:
    return any(np.isnan(real(array)).any() for array in arrays)
