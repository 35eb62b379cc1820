"""A layer holds other weights than its counterpart."""

from dataclasses import replace

from onnxdiff.diagnose.causes.tied_weights import describe_tie
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import export_side
from onnxdiff.diagnose.weight_changes import describe_weights
from onnxdiff.verify.weights import one_sided_tie
from onnxdiff.verify.witnesses import WeightsDiffer

_OTHER_VERSION = {"close", "unrelated"}


def recognise(context: Context[WeightsDiffer]) -> Explanation | None:
    witness = context.witness
    unequal = witness.models.unequal_weights(witness.region)
    if witness.divergence and (tie := one_sided_tie(witness.models, unequal[0])):
        return describe_tie(tie)
    found = describe_weights(context.shared.weight_changes, unequal)
    if export_side(witness.models) and set((found.kind or "").split()) <= _OTHER_VERSION:
        message = f"{found.message} The file holds another version of these weights."
        found = replace(
            found, message=message, fix="Export this version of the model again, or load the file's checkpoint."
        )
    if context.shared.forward and witness.region.index not in context.shared.forward.known.faults:
        return replace(found, message=f"{found.message} This input does not show it.")
    return found
