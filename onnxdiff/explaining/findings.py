"""Put an explanation into words."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxdiff.core.arrays import gap, rms
from onnxdiff.core.framework import Framework
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.core.text import listed
from onnxdiff.explaining.chance import weights_only
from onnxdiff.explaining.network import Plan
from onnxdiff.explaining.residuals import Residuals
from onnxdiff.explaining.search import Explanation
from onnxdiff.reference.formats import FORMAT_NAMES

_TOO_FAINT = "its part in this output is too faint to tell its precision; a larger batch gives more to go on"


def regions_of(residuals: Residuals, explanation: Explanation) -> tuple[RegionResult, ...]:
    """One for each layer that could run in reduced precision, and a last one for the output."""
    excess = rms(residuals.residual({})) / max(rms(residuals.noise({}, 0)), 1.0)
    if explanation.result == "unconfirmed":
        return (RegionResult((), (), "not judged", excess, reason="it has too few independent values to decide"),)
    if explanation.result == "unexplained":
        return (RegionResult((), (), "unexplained", excess),)
    layers = [
        RegionResult((layer,), (), "not judged", reason=_TOO_FAINT)
        if layer in explanation.undecided
        else RegionResult((layer,), (), "precision", excess)
        if layer in explanation.plan
        else RegionResult((layer,), (), "rounding")
        for layer in residuals.network.layers
    ]
    return (*layers, RegionResult((), (), explanation.result, excess))


def findings_of(residuals: Residuals, explanation: Explanation, framework: Framework) -> Iterator[Finding]:
    plan, layers = explanation.plan, residuals.network.layers
    if explanation.result == "unexplained":
        closest = (
            f" The closest emulation, of {_formats(plan)} in {_names(list(plan))}, leaves {_error(residuals, plan)}."
        )
        yield Finding(
            "unexplained",
            "Neither rounding nor TF32, float16 or bfloat16 in any layers that were tried reproduces the observed "
            "output.",
            fix="Check that it was recorded with these weights and this input, in eval mode. "
            "Then run `onnxdiff check` or `onnxdiff capture` on the machine that gave it.",
            evidence=f"The error is {_error(residuals, {})}, {_scale(residuals)}." + (closest if plan else ""),
            region=0,
        )
    if explanation.result != "precision":
        return
    evidence = _before_and_after(residuals, plan)
    named = [layer for layer in layers if layer in plan and layer not in explanation.undecided]
    for layer in named:
        mode = plan[layer]
        name, fix = FORMAT_NAMES[mode.format], framework.full_precision(layer.op, mode.format)
        what = "operands and result" if mode.stores else "operands"
        message = f"The observed run computed {short_name(layer.op)} in {name}: its {what} were rounded to that format."
        kind = f"{layer.op} {name}"
        yield Finding(
            "precision", message, layer, side="a", fix=fix, evidence=evidence, kind=kind, region=layers.index(layer)
        )
    if not named:
        layer, mode = next(iter(plan.items()))
        message = f"The observed run used {_formats(plan)}, but this output does not tell in which layers."
        fix = framework.full_precision(layer.op, mode.format)
        yield Finding("precision", message, side="a", fix=fix, evidence=evidence, region=len(layers))


def notes_of(residuals: Residuals, explanation: Explanation) -> Iterator[Finding]:
    plan, size = explanation.plan, f"{_error(residuals, {})}, {_scale(residuals)}"
    if explanation.result == "rounding":
        yield Finding("rounding", f"The observed output is off by {size}. Rounding accounts for that.")
    if explanation.result == "unconfirmed":
        cause = _formats(plan) if plan else "rounding at a jump, such as a floor,"
        yield Finding(
            "unexplained",
            f"The observed output is off by {size}. That is a size that {cause} could give, "
            "but no emulation comes closer than chance would.",
            fix="Record the output for a larger batch, or run `onnxdiff check` on the machine that gave it.",
        )
    if likely := [layer for layer in explanation.undecided if layer in plan]:
        yield Finding("precision", f"The best fit also has {_names(likely)} in {_formats(plan)}, which is not certain.")


def _before_and_after(residuals: Residuals, plan: Plan) -> str:
    how, rest, closest = f"Emulating {_formats(plan)}", "Rounding accounts for the rest.", plan
    if rms(residuals.residual(weights_only(plan))) < rms(residuals.residual(plan)):
        how, closest = f"Rounding the weights to {_formats(plan)}", weights_only(plan)
        rest = "The rest has the size of the activations' rounding, which no emulation repeats at this depth."
    return (
        f"{how} in {len(plan)} of {len(residuals.network.layers)} layers brings the error from {_error(residuals, {})} "
        f"to {_error(residuals, closest)}, {_scale(residuals)}. {rest}"
    )


def _error(residuals: Residuals, plan: Plan) -> str:
    distance = gap(residuals.observed, residuals.output(plan))
    if odd := np.count_nonzero(np.isinf(distance)):
        return f"NaN or Inf in {odd} of {distance.size} elements"
    return f"{distance.max():.2g} at most ({rms(distance):.2g} RMS)"


def _scale(residuals: Residuals) -> str:
    output = residuals.output({})
    return f"in values of up to {np.abs(output[np.isfinite(output)]).max(initial=0):.3g}"


def _formats(plan: Plan) -> str:
    return " and ".join(dict.fromkeys(FORMAT_NAMES[mode.format] for mode in plan.values()))


def _names(layers: Sequence[Place]) -> str:
    return listed([layer.module or short_name(layer.op) for layer in layers])
