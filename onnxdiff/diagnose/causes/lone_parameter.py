"""Only one side has a parameter to train in a layer."""

from dataclasses import replace

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call
from onnxdiff.verify.gradients.witnesses import LoneParameter


def recognise(context: Context[LoneParameter]) -> Explanation | None:
    witness = context.witness
    message = f"Only {witness.models.name(witness.side)} has a parameter to train here: {witness.name}."
    fix = "Give both layers the same parameters, or freeze this one."
    found = at_call(witness, witness.side, witness.call, message, fix)
    return replace(found, kind=f"lone {witness.side} {witness.name.rpartition('.')[2]}")
