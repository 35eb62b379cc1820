"""The two sides define another thing. This names the calls and arguments that differ, and always applies."""

from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.diagnose.region_context import RegionContext


def recognise(context: RegionContext) -> Explanation | None:
    return for_export(context.models, context.aligned, context.fix, context.plain)
