"""Write notes on what this input does not show: definitions that differ elsewhere, and idle parts of the model."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.operations import family, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import AlignedCalls, align_calls, place_of
from onnxdiff.judge.definitions import call_names, differing_arguments
from onnxdiff.judge.fresh_inputs import is_mask
from onnxdiff.judge.model_pair import ModelPair, Setup

_SCALES = (1.0, 30.0, 1e-3)
_LEAST_TELLING_SIZE = 8  # fewer values than this may well be all zero, or all equal, in an ordinary input


def latent_notes(models: ModelPair, agreeing: Sequence[Region], setup: Setup) -> Iterator[Finding]:
    """Try regions that the sides spell differently on wider and narrower inputs. Repeated blocks are tried once."""
    scales: dict[Hashable, float | None] = {}
    for region in agreeing:
        aligned = align_calls(models, region)
        if aligned.only_moves or (aligned.same_spelling and not aligned.differing):
            continue
        key = tuple((call.place.op, repr(call.arguments)) for side in SIDES for call in aligned.calls(side))
        if key not in scales:
            scales[key] = next((scale for scale in _SCALES if _differs(models, region, scale, setup)), None)
        a, b = aligned.suspects()
        if not scales[key] and _differs_at_other_sizes(models, aligned):
            message = f"{_contrast(models, aligned)} This input does not show it, but one of another size does."
            yield Finding("definition", message, place_of(a), place_of(b), kind=message, region=region.index)
        elif scales[key]:
            message = (
                f"{_contrast(models, aligned)} This input does not show it, but values of about {scales[key]:g} do."
            )
            yield Finding("definition", message, place_of(a), place_of(b), kind=message, region=region.index)


def idle_notes(models: ModelPair) -> Iterator[Finding]:
    fix = "Compare on a varied, realistic input as well."
    capture = models.sides["b"].capture
    for path, value in capture.inputs.items():
        array = real(capture.tensors[value])
        # Masks of ones and token types of zeros are ordinary, beside an input that does vary.
        telling = len(capture.inputs) == 1 or (
            capture.values[value].dtype.startswith("float") and array.max(initial=0) != 1
        )
        if telling and array.size >= _LEAST_TELLING_SIZE and array.min() == array.max():
            message = f"Input {path} is all {array.flat[0]:g}, which exercises little: many faults would not show."
            yield Finding("unexplained", message, fix=fix)
            return
    for region in models.regions:
        calls = models.computing(region, "b")
        sources = [models.regions[index] for index in region.sources]
        activates = calls and family(calls[-1].place.op) == "activation"
        if activates and _is_dead(models, region) and not any(_is_dead(models, source) for source in sources):
            a, b = align_calls(models, region).suspects()
            message = f"{short_name(calls[-1].place.op)} gives only zeros here, so a fault near it would not show."
            yield Finding("unexplained", message, place_of(a), place_of(b), fix=fix, kind="dead activations")


def _is_dead(models: ModelPair, region: Region) -> bool:
    array = models.recorded(region, "b")
    return array.dtype.kind == "f" and array.size >= _LEAST_TELLING_SIZE and not array.flat[0] and not array.any()


def _differs(models: ModelPair, region: Region, scale: float, setup: Setup) -> bool:
    random = np.random.default_rng(0)
    substitutes, drawn = {}, {}
    for source in region.sources:
        name, array = models.regions[source].b.output, models.recorded(models.regions[source], "b")
        if array.dtype.kind == "f" and not is_mask(array) and name not in models.graphs["b"].tables:
            if name not in drawn:
                values = (scale * random.standard_normal(array.shape)).astype(array.dtype)
                # What a ReLU gave can never be negative, on any input.
                drawn[name] = np.abs(values) if array.min() == 0 < array.max() else values
            substitutes[source] = drawn[name]
    # A value that only one side reads is tied to those that the other reads, and cannot be drawn apart from them.
    if any(drawn.keys() - {models.regions[x].b.output for x in region.subgraph(side).feeds.values()} for side in SIDES):
        return False
    try:
        attempt = replace(setup, substitutes=substitutes)
        if not substitutes or models.compare(region, attempt).agrees:
            return False
    except NotEvaluable:
        return False
    try:
        return not models.compare(region, replace(attempt, values="checked")).agrees
    except NotEvaluable:  # A capture cannot confirm it, and a note needs no more than the fragments.
        return True


def _differs_at_other_sizes(models: ModelPair, aligned: AlignedCalls) -> bool:
    """A pooling's `ceil_mode` only matters where the windows do not fit evenly."""
    if not (aligned.same_spelling and len(aligned.call_pairs) == 1):
        return False
    shapes = []
    for side in SIDES:
        evaluator, (call,) = models.sides[side], aligned.calls(side)
        operand = evaluator.capture.tensors[call.inputs[0]] if len(call.inputs) == 1 else None
        if operand is None or operand.ndim < 3:
            return False
        try:
            shapes.append(
                evaluator.native(call, [np.pad(operand, [(0, 0)] * 2 + [(0, 1)] * (operand.ndim - 2))])[0].shape
            )
        except NotEvaluable:
            return False
    same_now = len({models.graphs[side].shape(aligned.calls(side)[0].outputs[0]) for side in SIDES}) == 1
    return same_now and shapes[0] != shapes[1]


def _contrast(models: ModelPair, aligned: AlignedCalls) -> str:
    if aligned.same_spelling:
        return differing_arguments(models, aligned.differing[0])
    a, b = (call_names(aligned.unmatched(side)) for side in SIDES)
    if a and b:
        return f"The definitions differ: {models.name('a')} calls {a} where {models.name('b')} calls {b}."
    return f"Only {models.name('a' if a else 'b')} calls {a or b} here."
