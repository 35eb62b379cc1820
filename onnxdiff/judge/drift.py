"""How far the two recorded runs are apart along the network, and what makes rounding grow."""

from collections.abc import Container, Iterator, Mapping

import numpy as np

from onnxdiff.core.arrays import blocks, gap, is_float, real
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import family, label, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import align_calls, place_of
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.sampling import element_sizes

_LEAST_GAIN = 8
_MOST_AMPLIFIERS = 3

_HOW = {
    "rounding": "it jumps where a rounding error crosses an integer",
    "reciprocal": "a reciprocal of a value near zero magnifies that value's error",
    "div": "a division by a value near zero magnifies that value's error",
    "rsqrt": "a reciprocal root of a value near zero magnifies that value's error",
    "log": "a logarithm near zero magnifies its operand's error",
    "sub": "a cancellation of nearly equal values leaves mostly their errors",
    "add": "a cancellation of nearly equal values leaves mostly their errors",
    "batchnorm": "statistics over few values, or a small variance, magnify the errors in them",
    "layernorm": "a small variance, or a large mean, magnifies the errors in the values",
    "groupnorm": "a small variance, or a large mean, magnifies the errors in the values",
    "instancenorm": "statistics over few values, or a small variance, magnify the errors in them",
    "argmax": "it jumps where two values are nearly tied",
    "topk": "it jumps where two values are nearly tied",
}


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


def gain(region: Region, drifts: Mapping[int, float | None]) -> float:
    incoming = max((drifts[source] or 0.0 for source in region.sources), default=0.0)
    own = drifts[region.index]
    return np.inf if own is None else 0.0 if incoming == np.inf else own / max(incoming, tolerances.NOISE)


def is_visible(models: ModelPair, region: Region, size: float | None) -> bool:
    """Whether the two recorded runs are further apart there than ordinary rounding leaves them."""
    integers = not is_float(models.recorded(region, "b").dtype)
    return size is None or size > (
        0 if integers else max(tolerances.VISIBLE, tolerances.PARTED_IN_16_BITS * models.unit(region))
    )


def raises_doubt(models: ModelPair, region: Region, drifts: Mapping[int, float | None]) -> bool:
    """For a region that was not judged. Only two runs that are close before it and after it speak for it."""
    return gain(region, drifts) > tolerances.UNJUDGED_GAIN or is_visible(models, region, drifts[region.index])


def amplifiers(models: ModelPair, drifts: Mapping[int, float | None], sound: Container[int]) -> list[Region]:
    """Of the regions that agree and have no fault behind them, those where the gap grows most."""
    grown = [
        r for r in models.regions if r.index in sound and (drifts[r.index] or 0) > tolerances.VISIBLE and not r.is_input
    ]
    ranked = sorted(grown, key=lambda region: gain(region, drifts), reverse=True)[:_MOST_AMPLIFIERS]
    chosen = [region for region in ranked if gain(region, drifts) >= _LEAST_GAIN] or grown[:1]
    return sorted(chosen, key=lambda region: region.index)


def accounted_for(models: ModelPair, region: Region) -> bool:
    """Whether each side's recorded result is what its calls give on its own recorded input.

    If so, and the calls agree on equal input, the gap can only have come in. If not, a replay does not tell the truth.
    """
    for side in SIDES:
        evaluator, recorded = models.sides[side], models.recorded(region, side)
        trusted = frozenset(
            (side, x.index) for x in region.subgraph(side).calls if evaluator.trusts(x) and not evaluator.replay
        )
        try:
            again = models.result(region, side, Setup("native", data=side, recast=False, trusted=trusted))
        except NotEvaluable:
            return False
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


def amplifier_note(models: ModelPair, region: Region, drifts: Mapping[int, float | None]) -> Finding:
    a, b = align_calls(models, region).suspects()
    call = a or b
    op = call.place.op if call else "the output"
    how = _HOW.get(family(op) or "", _HOW.get(label(op), "its result is very sensitive to its input here"))
    for side in SIDES:
        dtype = models.recorded(region, side).dtype.name
        sources = [models.regions[index] for index in region.sources]
        before = {models.recorded(source, side).dtype.name for source in sources if not source.is_input}
        if dtype in ("float16", "bfloat16") and dtype not in before:
            how = f"from here on {models.name(side)} computes in {dtype}"
    growth, size = gain(region, drifts), f"{drifts[region.index]:.2g} of the values' size"
    sudden = f"Rounding grows {growth:,.0f}-fold in {short_name(op)}, to {size}: {how}."
    gradual = f"Rounding errors add up from layer to layer, to {size} here. No single call magnifies them."
    return Finding(
        "rounding",
        f"{sudden if growth >= _LEAST_GAIN else gradual} On equal input the two sides agree.",
        place_of(a),
        place_of(b),
        region=region.index,
    )


def output_notes(models: ModelPair, sound: Container[int]) -> Iterator[Finding]:
    """People come with a number, the gap between the outputs, so say what it is when it looks alarming."""
    for pair, region in models.ends():
        a, b = real(models.recorded(region, "a")), real(models.recorded(region, "b"))
        if (
            region.index in sound
            and a.shape == b.shape
            and tolerances.VISIBLE < (largest := gap(a, b).max(initial=0)) < np.inf
        ):
            scale = np.abs(b[np.isfinite(b)]).max()
            yield Finding(
                "rounding",
                f"The two values of {output_name(pair.path)} differ by up to {largest:.3g} at a scale of {scale:.3g}. "
                "All of that is rounding.",
            )
