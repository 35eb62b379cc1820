"""Hold each call's gradient against the derivative of its result, and the model's own gradients against its calls'."""

from collections.abc import Callable
from dataclasses import replace

from onnxdiff.core.capture import Call
from onnxdiff.core.report import Finding
from onnxdiff.core.result import GRADIENTS, MODEL_GRADIENTS, Result, doubted, observed
from onnxdiff.core.text import sentence
from onnxdiff.errors import Crashed, NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit, audit_gradient, gradient_carriers
from onnxdiff.evaluation.random_inputs import upstream_gradients
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.training.model_gradients import crash_finding, unrecorded_gradient
from onnxdiff.judge.training.words import narrow_gradient_words, wrong_gradient_words
from onnxdiff.sides.side import Side


def check_gradients(side: Evaluator, forward: Result, progress: Callable[[str], None]) -> Result:
    """A call whose result is wrong is a finding already, and is not looked at again."""
    capture = side.capture
    carriers = gradient_carriers(capture)
    trained = {name for name, value in capture.values.items() if value.requires_grad}
    chosen = [call for call in capture.calls if forward.regions[call.index].result != "ignored"]
    calls = [call for call in chosen if not carriers.isdisjoint(call.inputs)]
    sound = [call for call in calls if side.audits[call.index].result not in ("kernel", "precision")]
    findings, unjudged = [], {}
    for call in sound:
        progress(f"Auditing the gradients: {call.index / len(capture.calls):.0%}")
        audit = audit_gradient(side, call, carriers)
        if audit.result == "clean" and set() < trained.intersection(call.inputs) < carriers.intersection(call.inputs):
            # In training a first layer gives no gradient for its input, and its kernel takes another path then.
            audit = audit_gradient(side, call, trained)
        if audit.result == "not judged":
            unjudged[call.index] = f"its gradient: {audit.detail}"
        elif audit.result != "clean":
            findings.append(_finding(side, call, audit))
    result = observed(GRADIENTS, findings) + Result(unjudged=unjudged)
    if not calls or 0 < len(unjudged) == len(sound):
        why = "none could be held against the reference" if calls else "no call's operands take one"
        result += doubted(GRADIENTS, Finding("unexplained", f"No gradient was judged: {why}.", phase="backward"))
    return result


def check_model_gradients(side: Side, evaluator: Evaluator, selection: Selection) -> Result:
    """A gradient hook is no call. Nor is a custom backward whose `apply` was bound before onnxdiff listened."""
    capture, upstream = evaluator.capture, upstream_gradients(evaluator.capture)
    if not upstream or not any(value.requires_grad and value.kind == "parameter" for value in capture.values.values()):
        return observed(MODEL_GRADIENTS)
    if not side.live:
        return observed(MODEL_GRADIENTS, doubt="only a live model has one")
    try:
        found = unrecorded_gradient(
            evaluator, "a", evaluator.framework.title, side.gradients(upstream), upstream, selection
        )
    except Crashed as error:
        found = [crash_finding(evaluator, "a", evaluator.framework.title, error)]
    except NotEvaluable as error:
        message = f"The model's own backward pass was not checked, so a gradient hook would not show: {error}."
        return doubted(MODEL_GRADIENTS, Finding("unexplained", message, phase="backward"))
    calls = {call.place: call.index for call in reversed(capture.calls)}
    return observed(MODEL_GRADIENTS, (replace(x, region=calls[x.a] if x.a else None) for x in found))


def _finding(side: Evaluator, call: Call, audit: GradientAudit) -> Finding:
    custom = audit.result == "custom"
    if custom:
        message = f"The custom backward of {call.place.op.removesuffix('.apply')} is not the derivative of its forward."
        fix = "Correct its backward(). If that is meant, as in a straight-through estimator, accept this finding."
    elif audit.precision:
        message, fix = narrow_gradient_words(side.framework.title, side, call, audit)
    else:
        message, fix = wrong_gradient_words(side.framework.title, call, audit)
    return Finding(
        "definition" if custom else "precision" if audit.precision else "kernel",
        sentence(message),
        call.place,
        phase="backward",
        side="a",
        fix=fix,
        evidence=audit.detail,
        kind=f"{call.place.op} {audit.operand}",
        region=call.index,
    )
