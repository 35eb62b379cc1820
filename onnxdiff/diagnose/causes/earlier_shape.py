"""Equal values reach an output or a call in another shape, which an earlier call gave them."""

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.model_pair import ModelPair


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    if region.a.calls or region.b.calls or context.witness.divergence.same_shape or models.has_other_sources(region):
        return None
    if (calls := where_shapes_part(models, region)) is None:
        return None
    fix = f"Make {models.name('a')}'s {short_name(calls[0].place.op)} give the shape that {models.name('b')} has."
    return Explanation(shape_words(models, *calls), calls[0].place, calls[1].place, fix=fix, kind=fix)


def where_shapes_part(models: ModelPair, region: Region) -> tuple[Call, Call] | None:
    """The calls after which the two sides hold the region's values in other shapes."""

    def is_apart(each: Region) -> bool:
        return models.recorded(each, "a").shape != models.recorded(each, "b").shape

    if not is_apart(region):
        return None
    while earlier := [models.regions[index] for index in region.sources if is_apart(models.regions[index])]:
        region = earlier[-1]

    def last_to_reshape(side: SideName) -> Call | None:
        graph, calls = models.graphs[side], region.subgraph(side).calls
        changing = (x for x in reversed(calls) if x.inputs and graph.shape(x.inputs[0]) != graph.shape(x.outputs[0]))
        return next(changing, calls[-1] if calls else None)

    a, b = map(last_to_reshape, SIDES)
    return (a, b) if a and b else None


def shape_words(models: ModelPair, a: Call, b: Call) -> str:
    own, other = (
        f"{models.name(side)}'s {short_name(call.place.op)} gives {list(models.graphs[side].shape(call.outputs[0]))}"
        for side, call in zip(SIDES, (a, b), strict=True)
    )
    return sentence(f"{own}, where {other}.")
