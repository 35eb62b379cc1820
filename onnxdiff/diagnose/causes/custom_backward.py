"""A backward pass that the user wrote gives another gradient than the other side."""

from onnxdiff.core.report import SIDES, opposite
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call, audit_of
from onnxdiff.evaluation.gradient_audit import is_custom
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, name = context.witness, context.witness.models.name
    customs = [(side, call) for side in SIDES for call in witness.calls(side) if is_custom(call)]
    if not customs:
        return None
    wrong = [(side, call) for side, call in customs if audit_of(witness, side, call).result == "custom"]
    side, call = (wrong or customs)[0]
    function = call.place.op.removesuffix(".apply")
    message = f"The custom backward of {name(side)}'s {function} gives another gradient than {name(opposite(side))}."
    if wrong:
        message += " It is not the derivative of its forward."
    return at_call(witness, side, call, message, "Correct its backward().")
