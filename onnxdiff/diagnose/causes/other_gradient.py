"""The results agree and the gradients do not. This always applies."""

from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call, last_call
from onnxdiff.evaluation.gradient_audit import bending_arguments
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, models = context.witness, context.witness.models
    a, b = (f"{models.name(side)}'s {call_names(witness.calls(side)) or 'value'}" for side in SIDES)
    message = f"{a} and {b} give the same result and other gradients."
    fix = "Check what each does where its input is zero or infinite."
    if not all(side.live for side in models.sides.values()):
        fix = "Look for no_grad, a hook or a custom backward. Comparing the live models tells whose gradient is wrong."
    bending = [", ".join(text for call in witness.calls(side) for text in bending_arguments(call)) for side in SIDES]
    if bending[0] != bending[1]:
        message += f" The first has {bending[0] or 'its defaults'}, and the second {bending[1] or 'its defaults'}."
        fix = "Give both calls the same arguments."
    return at_call(witness, "a", last_call(witness, "a"), message, fix)
