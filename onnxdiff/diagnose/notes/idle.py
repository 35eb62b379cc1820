"""Point out an input or an activation that exercises too little of the model."""

from collections.abc import Iterator

from onnxdiff.core.arrays import real
from onnxdiff.core.operations import family, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import Finding
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.model_pair import ModelPair

_LEAST_TELLING_SIZE = 8  # fewer values than this may well be all zero, or all equal, in an ordinary input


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
