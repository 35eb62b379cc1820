"""The two sides hold the same values in another order, and nothing undoes that."""

from onnxdiff.core.mode import output_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.places import layout_origin
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import permutes


def recognise(context: RegionContext) -> Explanation | None:
    region = context.region
    if (origin := layout_origin(context.models, region)) is None:
        return None
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        calls = [
            *filter(permutes, origin.subgraph(side).calls),
            *region.subgraph(side).calls,
            *origin.subgraph(side).calls,
        ]
        places[side] = calls[0].place if calls else None
    reached = output_name(region.output) if region.output is not None else "a call that depends on their order"
    return Explanation(
        f"From here on the two sides hold the same values in another order, and nothing undoes that before {reached}.",
        places["a"],
        places["b"],
        fix="Reorder the axes alike on both sides, or transpose back before the values are flattened or mixed.",
    )
