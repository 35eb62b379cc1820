"""A backward kernel does not give the derivative, or computes it in a narrower format."""

from dataclasses import replace

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.audits import WRITE_OUT, narrow_gradient_words, wrong_gradient_words
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call, audit_of, last_call
from onnxdiff.evaluation.gradient_audit import is_custom
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, models = context.witness, context.witness.models
    live = [side for side in SIDES if models.sides[side].live]
    audits = [(side, call, audit_of(witness, side, call)) for side in live for call in witness.calls(side)]
    for side, call, audit in audits:
        if audit.result == "kernel" and not is_custom(call):
            message, fix = wrong_gradient_words(models.name(side), call, audit)
            found = at_call(witness, side, call, f"Both sides compute the same here, but {message}", fix)
            return replace(found, cause="kernel", side=side, evidence=f"{found.evidence} {audit.detail}")
    # Only where the gradients agree in float64, or reduced precision would hide a fault beside it.
    imprecise = {each.imprecise for each in witness.found}
    for side, call, audit in audits:
        if audit.precision and side in imprecise and None not in imprecise:
            found = at_call(
                witness, side, call, *narrow_gradient_words(models.name(side), models.sides[side], call, audit)
            )
            return replace(found, cause="precision", side=side, evidence=f"{found.evidence} {audit.detail}")
    for each in witness.found:
        if each.imprecise and (last := last_call(witness, each.imprecise)) and not is_custom(last):
            name = short_name(last.place.op)
            message = (
                f"Both sides' gradients agree in float64, but {models.name(each.imprecise)}'s {name} "
                "loses more of it on this data than rounding allows."
            )
            found = at_call(replace(witness, found=[each]), each.imprecise, last, message, WRITE_OUT.format(name))
            return replace(found, cause="kernel", side=each.imprecise)
    return None
