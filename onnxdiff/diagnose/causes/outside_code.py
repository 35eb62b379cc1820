"""NumPy, PIL or OpenCV code makes the difference. Its steps were not recorded, so the values have to tell."""

from dataclasses import replace

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import imports_data
from onnxdiff.core.layout import squeezed
from onnxdiff.core.report import SIDES
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.diagnose.resemblance import resemblance


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    outside = {side: [*filter(_is_outside, region.subgraph(side).calls)] for side in SIDES}
    if not any(outside.values()) or context.fix:
        return None
    for side, graph in models.graphs.items():
        # Behind a layer the values no longer show what the code did, nor that it is the code that differs.
        own = region.subgraph(side)
        weights = graph.parameter_views.intersection(name for call in own.calls for name in call.inputs)
        has_layer = any(len(squeezed(graph.shape(name))) > 1 for name in weights)
        if has_layer or (outside[side] and graph.size(outside[side][-1].outputs[0]) != graph.size(own.output)):
            return None
    a, b = (context.experiment.result(region, side).value for side in SIDES)
    found = resemblance(a, region.layout.to_a(b) if a.shape == region.layout.shape else b, "side a")
    alone = all(_is_outside(call) for side in SIDES for call in models.computing(region, side))
    if not (found or alone):
        return None
    what, fix = found or ("", "Compare the two pieces of code, step by step.")
    owners = "both sides run" if all(outside.values()) else f"side {'a' if outside['a'] else 'b'} runs"
    message = f"The values differ after code that {owners} outside the framework, as in NumPy, PIL or OpenCV."
    message = f"{message} {sentence(what)}" if what else message
    places = {side: outside[side][-1].place if outside[side] else context.plain.at(side) for side in SIDES}
    return replace(context.plain, message=message, a=places["a"], b=places["b"], fix=fix, verified=False, kind=message)


def _is_outside(call: Call) -> bool:
    return call.fragment is None and bool(call.inputs) and imports_data(call)
