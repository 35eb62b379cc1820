"""One side runs a batch normalisation in train mode, and the other in eval mode."""

from onnxdiff.core.report import SIDES, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.state import normalises_by_batch


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    norms = {
        side: [call for call in region.subgraph(side).calls if normalises_by_batch(call) is not None] for side in SIDES
    }
    if any(len(calls) != 1 for calls in norms.values()):
        return None
    training = [side for side in SIDES if normalises_by_batch(norms[side][0])]
    if len(training) != 1:
        return None
    message = sentence(
        f"{models.name(training[0])} runs this layer in train mode, on the batch's own statistics, and "
        f"{models.name(opposite(training[0]))} in eval mode, on the running statistics."
    )
    fix = "Give it the same mode on both sides: check training=, use_global_stats, and any override of train()."
    places = {side: calls[0].place for side, calls in norms.items()}
    return Explanation(message, places["a"], places["b"], fix=fix, kind=message)
