"""The gradients differ only at a point with no derivative, where each framework picks its own."""

from dataclasses import replace

from onnxdiff.core.operations import label, short_name
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call, last_call
from onnxdiff.diagnose.known.rules import applied, rules_for
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, models = context.witness, context.witness.models
    if not witness.at_kinks:
        return None
    call = last_call(witness, "a")
    message = (
        f"The gradients of {short_name(call.place.op) if call else 'these calls'} differ only at a tie or a kink, "
        "where there is no derivative and each framework picks its own subgradient. Just beside it they agree."
    )
    found = at_call(witness, "a", call, message)
    calls = [each for side in SIDES for each in witness.calls(side) if models.graphs[side].computes(each)]
    names = {label(each.place.op) for each in calls}
    if len(names) == 1 and len(calls) == len(SIDES) and (known := rules_for(models, "kink", names.pop())):
        found = applied(known[0], models, found)
    if not witness.reaches:
        return found
    message = f"{found.message} This input has such values, and they change the gradient of {witness.reaches}."
    fix = "Write the call in a form whose subgradient both frameworks agree on, or keep the values apart."
    return replace(found, message=message, fix=found.fix or fix)
