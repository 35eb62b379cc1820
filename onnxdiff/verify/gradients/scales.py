"""How much more one loop's loss counts than another's.

A loop may scale the loss, or the gradients, or both. So one run's backward passes are first brought to the other's
scale, and judged as any are. What is left is the way from those to the optimizer: see `given.py`.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.match.weights import WeightPair, pair_weights
from onnxdiff.reference import tolerances
from onnxdiff.verify.gradients.comparison import gradient_gaps, gradient_limit, pieces


def nearest_factor(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """That which brings each first array nearest to its second. Zero where there is none."""
    size = sum(float(np.vdot(real(x), real(x))) for x, _ in pairs)
    return sum(float(np.vdot(real(x), real(y))) for x, y in pairs) / size if 0 < size < np.inf else 0.0


def loss_scale(own: Capture, other: Capture) -> float:
    """The factor that brings the gradients of one run's outputs to the other's."""
    a, b = own.gradients or {}, other.gradients or {}
    pairs = [(a[x.a], b[x.b]) for x in pair_outputs(own, other) if x.a and x.b and x.a in a and x.b in b]
    factor = nearest_factor([(x, y) for x, y in pairs if x.shape == y.shape])
    return factor if np.isfinite(factor) and factor and abs(factor - 1) > tolerances.LAST_BITS else 1.0


def piece_scales(parts: Sequence[Capture], whole: Capture) -> list[float] | None:
    """The factors with which the weights' gradients of a batch's pieces add up to the whole batch's, if any do."""
    held: list[Mapping[str, np.ndarray]] = [part.gradients or {} for part in parts]
    if not (all(held) and (wanted := whole.gradients)):
        return None
    graphs = (Graph(each, each.outputs.values()) for each in (parts[0], whole))
    pairs = [x for x in pair_weights(next(graphs), next(graphs)).pairs if x.layout and x.b.piece.parameter in wanted]
    products = np.zeros((len(parts) + 1, len(parts) + 1))
    for pair in pairs:
        rows = [pieces(pair, each, {})[0].ravel() for each in held]
        stacked = np.stack([*rows, pieces(pair, {}, wanted)[1].ravel()])
        products += stacked @ stacked.T
    if not (pairs and np.isfinite(products).all()):
        return None
    limit = gradient_limit([*held[0].values(), *wanted.values()])

    def fits(scales: np.ndarray) -> bool:
        def both(pair: WeightPair) -> tuple[np.ndarray, np.ndarray]:
            total = np.sum([x * pieces(pair, each, {})[0] for x, each in zip(scales, held, strict=True)], axis=0)
            return total, pieces(pair, {}, wanted)[1]

        return bool((scales > 0).all()) and max(gradient_gaps(pairs, both).values()) <= limit

    equal = np.full(len(parts), products[-1, :-1].sum() / (products[:-1, :-1].sum() or 1.0))
    free = np.linalg.lstsq(products[:-1, :-1], products[-1, :-1], rcond=None)[0]
    return next((scales.tolist() for scales in (equal, free) if fits(scales)), None)
