"""A kernel that is wrong on all data looks like a wrong export, until the other side agrees with that export."""

from onnxdiff.core.report import SIDES, opposite
from onnxdiff.diagnose.causes.kernel import describe_kernel
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import export_side
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.changes import ByFragment
from onnxdiff.verify.outcome import outcome_of


def recognise(context: RegionContext) -> Explanation | None:
    models, region, aligned, experiment = context.models, context.region, context.aligned, context.experiment
    if len(aligned.call_pairs) != 1 or not aligned.same_spelling or aligned.differing or context.fix:
        return None
    if export_side(models):
        return None  # The model's own export has the exporter's fault too, and is no second opinion.
    for side in SIDES:
        call = aligned.call_pairs[0][side]
        if models.sides[side].audits[call.index].result != "exporter":
            continue
        own = experiment.changed(ByFragment(side, {call.index})).result(region, side)
        other = experiment.by("native").result(region, opposite(side))
        if outcome_of(models, region, *((own, other) if side == "a" else (other, own))).agrees:
            return describe_kernel(models, region, side, call)
    return None
