"""A call of one model does not compute what its ONNX form says, or its gradient is not the derivative."""

from onnxdiff.core.capture import Call
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.audits import audit_words, narrow_gradient_words, wrong_gradient_words
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit
from onnxdiff.verify.single.backward import GradientAuditFails
from onnxdiff.verify.single.forward import AuditFails


def recognise(context: Context[AuditFails | GradientAuditFails]) -> Explanation | None:
    witness = context.witness
    if isinstance(witness, GradientAuditFails):
        return _of_gradient(witness.side, witness.call, witness.audit)
    call, audit = witness.call, witness.audit
    message, fix = audit_words(witness.side.framework.title, witness.side, call)
    kind = f"{call.place.op} {audit.precision or ''}".strip()
    return on_one_side("a", call.place, message, cause=audit.result, fix=fix, evidence=audit.detail or None, kind=kind)


def _of_gradient(side: Evaluator, call: Call, audit: GradientAudit) -> Explanation:
    custom = audit.result == "custom"
    if custom:
        message = f"The custom backward of {call.place.op.removesuffix('.apply')} is not the derivative of its forward."
        fix = "Correct its backward(). If that is meant, as in a straight-through estimator, accept this finding."
    elif audit.precision:
        message, fix = narrow_gradient_words(side.framework.title, side, call, audit)
    else:
        message, fix = wrong_gradient_words(side.framework.title, call, audit)
    cause = "definition" if custom else "precision" if audit.precision else "kernel"
    kind = f"{call.place.op} {audit.operand}"
    return on_one_side("a", call.place, sentence(message), cause=cause, fix=fix, evidence=audit.detail, kind=kind)
