"""The calls are right, but one of them is handed another tensor than its counterpart."""

from onnxdiff.core.mode import output_name
from onnxdiff.core.report import SIDES
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.expressions import rewriting
from onnxdiff.diagnose.operands import source_name
from onnxdiff.diagnose.places import readers
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import align_calls


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    if not (context.aligned.only_moves and models.has_other_sources(region)):
        return None
    a, b = (source_name(models, region, side) for side in SIDES)
    verb = "returns" if region.output is not None else "passes on"
    where = f" as {output_name(region.output)}" if region.output else ""
    places = readers(models, region)
    message = sentence(f"{models.name('a')} {verb} {a}{where}, where {models.name('b')} {verb} {b}.")
    return Explanation(
        message,
        places["a"],
        places["b"],
        fix=rewriting(models, region, align_calls(models, region)) or "Check which tensor is used here.",
        kind=message,
    )
