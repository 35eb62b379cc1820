"""Only one side cuts a part out of a tensor, and its result has another shape from there on."""

from onnxdiff.core.capture import Call
from onnxdiff.core.edits import RemoveCall
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.model_pair import ModelPair


def recognise(context: RegionContext) -> Explanation | None:
    """For `x.max(1)[0]`, where B's call gives the values and their indices, and A's gives the values alone."""
    models, region = context.models, context.region
    if context.witness.divergence.same_shape:
        return None
    a, b = models.graphs.values()
    for call in (call for call in region.a.calls if label(call.place.op) == "getitem"):
        own = a.producer.get(call.inputs[0])
        source = region.a.feeds.get((call.index, call.inputs[0]))
        theirs = region.b.calls if source is None else [b.producer.get(models.regions[source].b.output)]
        other = next((x for x in theirs if own and x and label(x.place.op) == label(own.place.op)), None)
        if not (own and other and len(own.outputs) == 1 < len(other.outputs)):
            continue
        port, name = models.name("a"), short_name(own.place.op)
        shapes = " into ".join(str(list(a.shape(value))) for value in (call.inputs[0], call.outputs[0]))
        message = fewer_results(models, other)
        message += f" So {port}'s index takes a part of that tensor, and turns its shape from {shapes}."
        fix = f"Remove the index after {port}'s {name}."
        return Explanation(message, call.place, other.place, fix=fix, kind=fix, edits=(RemoveCall(call.place),))
    return None


def fewer_results(models: ModelPair, other: Call) -> str:
    theirs = f"{models.name('b')}'s {short_name(other.place.op)} gives {len(other.outputs)} tensors"
    return sentence(f"{theirs}, and {models.name('a')}'s gives one.")
