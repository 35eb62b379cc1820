"""A node of an exported file gives more than float16 holds."""

import numpy as np

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.diagnose.fixes import is_node
from onnxdiff.diagnose.region_context import RegionContext


def recognise(context: RegionContext) -> Explanation | None:
    for side in SIDES:
        tensors = context.models.sides[side].capture.tensors
        for call in filter(is_node, context.region.subgraph(side).calls):
            infinite = any(tensors[x].dtype == np.float16 and np.isinf(tensors[x]).any() for x in call.outputs)
            if infinite and all(np.isfinite(tensors[x]).all() for x in call.inputs):
                message = f"The result of {short_name(call.place.op)} overflows float16, which ends at 65504."
                fix = "Keep this node and those that read it in float32, with the converter's node_block_list."
                return on_one_side(side, call.place, message, cause="precision", fix=fix)
    return None
