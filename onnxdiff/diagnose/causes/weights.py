"""A layer holds other weights than its counterpart."""

from dataclasses import replace

from onnxdiff.diagnose.causes.tied_weights import describe_tie
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.weight_changes import describe_weights
from onnxdiff.verify.weights import one_sided_tie
from onnxdiff.verify.witnesses import WeightsDiffer


def recognise(context: Context[WeightsDiffer]) -> Explanation | None:
    witness = context.witness
    unequal = witness.models.unequal_weights(witness.region)
    if witness.divergence and (tie := one_sided_tie(witness.models, unequal[0])):
        return describe_tie(tie)
    found = describe_weights(context.shared.weight_changes, unequal)
    if context.shared.forward and witness.region.index not in context.shared.forward.known.faults:
        return replace(found, message=f"{found.message} This input does not show it.")
    return found
