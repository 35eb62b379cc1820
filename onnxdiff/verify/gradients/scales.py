"""How much more one loop's loss counts than another's.

A loop may scale the loss, or the gradients, or both. So one run's backward passes are first brought to the other's
scale, and judged as any are. What is left is the way from those to the optimizer: see `given.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from onnxdiff.core.arrays import real, relative_gap, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.match.weights import WeightPair, pair_weights
from onnxdiff.reference import tolerances
from onnxdiff.verify.gradients.comparison import gradient_gaps, gradient_limit, pieces

_FEWEST_FITTED = 4  # Two factors would fit so few elements by chance.


def nearest_factor(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """That which brings each first array nearest to its second. Zero where there is none."""
    size = sum(float(np.vdot(real(x), real(x))) for x, _ in pairs)
    return sum(float(np.vdot(real(x), real(y))) for x, y in pairs) / size if 0 < size < np.inf else 0.0


def loss_scale(own: Capture, other: Capture) -> float:
    """The factor that brings the gradients of one run's outputs to the other's."""
    if (exact := same_loss(own, other)) is not None:
        return exact if abs(exact - 1) > tolerances.LAST_BITS else 1.0
    a, b = own.gradients or {}, other.gradients or {}
    pairs = [(a[x.a], b[x.b]) for x in pair_outputs(own, other) if x.a and x.b and x.a in a and x.b in b]
    factor = nearest_factor([(x, y) for x, y in pairs if x.shape == y.shape])
    return factor if np.isfinite(factor) and factor and abs(factor - 1) > tolerances.LAST_BITS else 1.0


def same_loss(own: Capture, other: Capture) -> float | None:
    """That factor, if the two loops can be shown to take one loss even where their outputs differ, as by dropout.

    A squared error or a cross entropy sends back a known function of the output, less the label. So the difference of
    the two gradients must be a multiple of the difference of that function.
    """
    a, b, factors = own.gradients or {}, other.gradients or {}, []
    limit = gradient_limit([*a.values(), *b.values()])
    for pair in pair_outputs(own, other):
        x, y = pair.a or "", pair.b or ""
        if x not in ends_of(own) and y not in ends_of(other):
            continue
        if x not in a or y not in b or a[x].size != b[y].size or (a[x].shape != b[y].shape and a[x].size > 1):
            return None
        values = real(own.tensors[x]), real(other.tensors[y])
        fits = (_fit(real(a[x]), real(b[y]), link(values[0]) - link(values[1]), limit) for link in _links(values[0]))
        factors.append(next(filter(None, fits), 0.0))
    return factors[0] if factors and min(factors) > 0 and max(factors) / min(factors) - 1 <= limit else None


def ends_of(capture: Capture) -> set[str]:
    """The outputs whose gradients come from outside the model alone."""
    held = capture.gradients or {}
    read = {name for call in capture.calls if any(x in held for x in call.outputs) for name in call.inputs}
    return {name for name in capture.outputs.values() if name in held and name not in read}


def _links(output: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    from scipy.special import expit, softmax  # Only recorded loops need it.

    if output.size <= _FEWEST_FITTED:
        return [np.zeros_like]
    classes = [partial(softmax, axis=axis) for axis in {output.ndim - 1, min(1, output.ndim - 1)}]
    return [np.zeros_like, np.asarray, expit, *classes]


def _fit(own: np.ndarray, other: np.ndarray, moved: np.ndarray, limit: float) -> float | None:
    own, other = own.ravel(), other.ravel()
    counted = (own != 0) | (other != 0)  # An ignored label sends nothing back.
    columns = np.stack([own, moved.ravel() * counted], axis=1)
    if not (np.isfinite(columns).all() and np.isfinite(other).all()):
        return None
    sizes = np.array([rms(column) or 1.0 for column in columns.T])
    solution = np.linalg.lstsq(columns / sizes, other, rcond=None)[0] / sizes
    return float(solution[0]) if relative_gap(columns @ solution, other) <= limit else None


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
