"""How far the two recorded runs are apart along the network, and what makes rounding grow."""

from collections.abc import Container, Mapping

import numpy as np

from onnxdiff.core.arrays import blocks, gap, real, rounds
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.changes import ByFragment, DataOf, OwnDtype
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair

LEAST_GAIN = 8
_MOST_AMPLIFIERS = 3

Drifts = Mapping[int, float | None]
"""`drift` of each region, by its index."""


def drift(models: ModelPair, region: Region) -> float | None:
    """The largest gap over the values' RMS size. None where the shapes differ."""
    a, b = models.recorded(region, "a"), models.recorded(region, "b")
    if a.shape != region.layout.shape:
        return None
    b = region.layout.to_a(b)
    if a.dtype != np.float32 or b.dtype != np.float32:
        a, b = real(a), real(b)
    with np.errstate(all="ignore"):
        parts = np.array([(np.abs(x - y).max(), np.square(y).sum()) for x, y in blocks(a, b)] or [(0, 0)], np.float64)
        largest, size = float(parts[:, 0].max()), float(np.sqrt(parts[:, 1].sum() / max(b.size, 1)))
        if not np.isfinite(largest + size) or (largest and not size):
            a, b = real(a), real(b)
            largest = float(gap(a, b).max(initial=0))
            finite = np.concatenate([a[np.isfinite(a)], b[np.isfinite(b)], [0]])
            size = float(np.sqrt(np.square(finite).mean()))
    return largest / size if largest and size else 0.0 if not largest else np.inf


def gain(region: Region, drifts: Drifts) -> float:
    incoming = max((drifts[source] or 0.0 for source in region.sources), default=0.0)
    own = drifts[region.index]
    return np.inf if own is None else 0.0 if incoming == np.inf else own / max(incoming, tolerances.NOISE)


def is_visible(models: ModelPair, region: Region, size: float | None) -> bool:
    """Whether the two recorded runs are further apart there than ordinary rounding leaves them."""
    integers = not rounds(models.recorded(region, "b").dtype)
    return size is None or size > (
        0 if integers else max(tolerances.VISIBLE, tolerances.PARTED_IN_16_BITS * models.unit(region))
    )


def raises_doubt(models: ModelPair, region: Region, drifts: Drifts, most_gain: float) -> bool:
    """For a region that was not judged. Only two runs that are close before it and after it speak for it."""
    return gain(region, drifts) > most_gain or is_visible(models, region, drifts[region.index])


def amplifiers(models: ModelPair, drifts: Drifts, sound: Container[int]) -> list[Region]:
    """Of the regions that agree and have no fault behind them, those where the gap grows most."""
    grown = [
        r for r in models.regions if r.index in sound and (drifts[r.index] or 0) > tolerances.VISIBLE and not r.is_input
    ]
    ranked = sorted(grown, key=lambda region: gain(region, drifts), reverse=True)[:_MOST_AMPLIFIERS]
    chosen = [region for region in ranked if gain(region, drifts) >= LEAST_GAIN] or grown[:1]
    return sorted(chosen, key=lambda region: region.index)


def accounted_for(models: ModelPair, region: Region) -> bool:
    """Whether each side's recorded result is what its calls give on its own recorded input.

    If so, and the calls agree on equal input, the gap can only have come in. If not, a replay does not tell the truth.
    """
    for side in SIDES:
        evaluator, recorded = models.sides[side], models.recorded(region, side)
        if not evaluator.capture.replaced.keys().isdisjoint(region.subgraph(side).program.leaves):
            continue  # The gap came in with the weights.
        trusted = {x.index for x in region.subgraph(side).calls if evaluator.trusts(x) and not evaluator.replay}
        changes = DataOf(side), OwnDtype({name for _, name in models.recast}), ByFragment(side, trusted)
        again = Experiment(models, "native", changes).result(region, side)
        if again.shape != recorded.shape:
            return False
        # With no replay, the fragment's value stands in, and under a wide bound it may be far from the kernel's.
        room = (
            np.minimum(2 * again.radius, tolerances.VACUOUS * element_sizes(real(recorded)))
            if trusted
            else 2 * again.radius
        )
        if (gap(exact(recorded).value, again.value) > room).any():
            return False
    return True
