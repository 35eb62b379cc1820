"""A gap that is too small to count where it starts, and that later calls magnify."""

from dataclasses import replace

from onnxdiff.diagnose.definitions import describe
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import align_calls


def recognise(context: RegionContext) -> Explanation | None:
    if not context.witness.magnified:
        return None
    aligned = align_calls(context.models, context.region)
    found = describe(context.models, context.region, aligned, context.witness.divergence, None)
    return replace(found, message=f"{found.message} The gap is small here, and later calls magnify it.")
