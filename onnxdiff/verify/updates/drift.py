"""How far two training runs' weights are apart, and whether they moved alike between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import is_float, real, relative_gap, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.place import Place
from onnxdiff.match.transfer import both_pieces
from onnxdiff.match.weights import WeightPair
from onnxdiff.reference import tolerances
from onnxdiff.reference.formats import unit_roundoff
from onnxdiff.verify.updates.comparison import storing_error, update_gap


@dataclass(frozen=True)
class WeightGap:
    size: float
    name: str
    a: Place
    b: Place


def weight_gap(pairs: Sequence[WeightPair], a: Capture, b: Capture) -> WeightGap | None:
    """The pair that is furthest apart, relative to its size."""
    gaps = [_gap(pair, relative_gap(*both_pieces(pair, a, b))) for pair in pairs if pair.layout]
    return max(gaps, key=lambda gap: gap.size, default=None)


def change_gap(
    pairs: Sequence[WeightPair], before: tuple[Capture, Capture], after: tuple[Capture, Capture], steps: int
) -> WeightGap | None:
    """The pair whose two changes differ most, relative to the change, and beyond what storing the weights rounds."""
    gaps, noisy = [], False
    for pair in pairs:
        names = pair.a.piece.parameter, pair.b.piece.parameter
        if not pair.layout or not all(map(_same_tensor, names, before, after)):
            continue
        stored = both_pieces(pair, *after)
        (x0, y0), (x, y) = map(real, both_pieces(pair, *before)), map(real, stored)
        with np.errstate(invalid="ignore"):
            own, other = x - x0, y - y0
        both_moved = own.any() and other.any()
        in_line = abs(np.vdot(own, other)) >= tolerances.IN_LINE * own.size * rms(own) * rms(other)
        if both_moved and pair.a.kind == "shift" and np.isfinite(own + other).all() and not in_line:
            noisy = True
        elif not (both_moved and pair.a.kind == "mean" and noisy):
            unit = max((unit_roundoff(each.dtype.name) for each in stored if is_float(each.dtype)), default=0.0)
            gaps.append(_gap(pair, update_gap(own, other, storing_error(y, unit, steps))))
    return max(gaps, key=lambda gap: gap.size, default=None)


def _same_tensor(name: str, before: Capture, after: Capture) -> bool:
    return name in before.values and before.values[name].shape == after.values[name].shape


def _gap(pair: WeightPair, size: float) -> WeightGap:
    return WeightGap(size, pair.a.piece.parameter, pair.a.call.place, pair.b.call.place)
