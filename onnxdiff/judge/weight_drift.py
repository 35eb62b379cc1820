"""How far two training runs' weights are apart, and whether they moved alike between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.capture import Capture
from onnxdiff.core.place import Place
from onnxdiff.match.transfer import both_pieces
from onnxdiff.match.weights import WeightPair
from onnxdiff.reference import tolerances
from onnxdiff.reference.formats import unit_roundoff


@dataclass(frozen=True)
class Gap:
    size: float
    name: str
    a: Place
    b: Place


def weight_gap(pairs: Sequence[WeightPair], a: Capture, b: Capture) -> Gap | None:
    """The pair that is furthest apart, relative to its size."""
    gaps = []
    for pair in filter(lambda pair: pair.layout, pairs):
        x, y = map(real, both_pieces(pair, a, b))
        gaps.append(_gap(pair, _distance(x, y), max(_norm(x), _norm(y))))
    return max(gaps, key=lambda gap: gap.size, default=None)


def update_gap(
    pairs: Sequence[WeightPair], before: tuple[Capture, Capture], after: tuple[Capture, Capture], steps: int
) -> Gap | None:
    """The pair whose two changes differ most, relative to the change, and beyond what storing the weights rounds."""
    gaps, noisy = [], False
    for pair in pairs:
        names = pair.a.piece.parameter, pair.b.piece.parameter
        if not pair.layout or not all(map(_same_tensor, names, before, after)):
            continue
        stored = both_pieces(pair, *after)
        (x0, y0), (x, y) = map(real, both_pieces(pair, *before)), map(real, stored)
        moves = sorted([_distance(x, x0), _distance(y, y0)])
        if (
            moves[0]
            and pair.a.kind == "shift"
            and abs(np.vdot(x - x0, y - y0)) < tolerances.IN_LINE * moves[0] * moves[1]
        ):
            noisy = True
            continue
        if moves[0] and pair.a.kind == "mean" and noisy:
            continue
        unit = max((unit_roundoff(each.dtype.name) for each in stored if is_float(each.dtype)), default=0.0)
        rounding = tolerances.ROUNDINGS_PER_STEP * steps**0.5 * unit * _norm(y)
        with np.errstate(invalid="ignore"):
            gaps.append(_gap(pair, max(_distance(x - x0, y - y0) - rounding, 0.0), moves[1]))
    return max(gaps, key=lambda gap: gap.size, default=None)


def _same_tensor(name: str, before: Capture, after: Capture) -> bool:
    return name in before.values and before.values[name].shape == after.values[name].shape


def _gap(pair: WeightPair, distance: float, scale: float) -> Gap:
    size = 0.0 if not distance else distance / scale if 0 < scale < np.inf else np.inf
    return Gap(size, pair.a.piece.parameter, pair.a.call.place, pair.b.call.place)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x[np.isfinite(x)]))


def _distance(x: np.ndarray, y: np.ndarray) -> float:
    unequal = ~((x == y) | (np.isnan(x) & np.isnan(y)))
    difference = x[unequal] - y[unequal]
    return _norm(difference) if np.isfinite(difference).all() else np.inf
