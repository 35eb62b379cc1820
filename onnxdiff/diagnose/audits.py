"""Put a failed audit into words."""

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import short_name
from onnxdiff.core.text import sentence
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit
from onnxdiff.reference import formats
from onnxdiff.reference.formats import FORMAT_NAMES

WRITE_OUT = "Write {} out in simpler calls, and report the bug to the framework."


def audit_words(owner: str, side: Evaluator, call: Call) -> tuple[str, str]:
    """The message and the fix for a call that failed its audit."""
    name, audit = short_name(call.place.op), side.audits[call.index]
    if audit.result == "exporter":
        return (
            f"The ONNX export of {name} does not compute what the call does.",
            f"Write {name} in calls that export rightly. If the model is never exported, pass --allow exporter.",
        )
    if audit.result == "runtime":
        return (
            f"ONNX Runtime gets {name} wrong here. The call itself agrees with float64.",
            "Try another version of ONNX Runtime. If the model never runs there, pass --allow runtime.",
        )
    if audit.precision:
        fix = side.framework.full_precision(call.place.op, audit.precision)
        return sentence(f"{owner} ran {name} in {FORMAT_NAMES[audit.precision]}."), fix
    return wrong_kernel_words(owner, name)


def wrong_kernel_words(owner: str, name: str) -> tuple[str, str]:
    return (
        sentence(f"{owner}'s {name} kernel gives a wrong result on this data, by more than rounding allows."),
        f"Write {name} out in simpler calls or run it in float64, and report the bug to the framework.",
    )


def narrow_gradient_words(owner: str, side: Evaluator, call: Call, audit: GradientAudit) -> tuple[str, str]:
    assert audit.precision is not None
    op, name = call.place.op, formats.FORMAT_NAMES[audit.precision]
    message = f"{owner} ran the backward pass of {short_name(op)} in {name}."
    return message, side.framework.full_precision(op, audit.precision)


def wrong_gradient_words(owner: str, call: Call, audit: GradientAudit) -> tuple[str, str]:
    name = short_name(call.place.op)
    message = f"{owner}'s {name} gives a wrong gradient for its {audit.operand}: not the derivative of its result."
    if audit.missing:
        message = f"{owner}'s {name} gives no gradient for its {audit.operand}, though its result depends on that."
    return message, WRITE_OUT.format(name)
