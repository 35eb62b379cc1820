"""Say what the gap between two matching runs is, and where it grows."""

from collections.abc import Container, Iterator

import numpy as np

from onnxdiff.core.arrays import gap, real
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import family, label, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.reference import tolerances
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.drift import LEAST_GAIN, Drifts, gain
from onnxdiff.verify.model_pair import ModelPair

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


def amplifier_note(models: ModelPair, region: Region, drifts: Drifts) -> Finding:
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
        f"{sudden if growth >= LEAST_GAIN else gradual} On equal input the two sides agree.",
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
