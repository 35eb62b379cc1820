"""Hold each call's gradient against the derivative of its result. The regions are those of the forward pass."""

from collections.abc import Callable
from dataclasses import replace

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import Finding
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit, audit_gradient, gradient_carriers
from onnxdiff.judge.definitions import sentence
from onnxdiff.judge.single.part import Part
from onnxdiff.recording.autograd import Differentiate


def with_gradients(
    forward: Part, side: Evaluator, differentiate: Differentiate, progress: Callable[[str], None]
) -> Part:
    """One finding for each place. A call whose result is wrong is a finding already, and is not looked at again."""
    capture, regions = side.capture, list(forward.regions)
    carriers = gradient_carriers(capture)
    trained = {name for name, value in capture.values.items() if value.requires_grad}
    chosen = [call for call in capture.calls if regions[call.index].result != "ignored"]
    calls = [call for call in chosen if not carriers.isdisjoint(call.inputs)]
    sound = [call for call in calls if side.audits[call.index].result not in ("kernel", "precision")]
    findings = []
    unjudged = 0
    for call in sound:
        progress(f"Auditing the gradients: {call.index / len(regions):.0%}")
        audit = audit_gradient(side, differentiate, call, carriers)
        if audit.result == "clean" and set() < trained.intersection(call.inputs) < carriers.intersection(call.inputs):
            # In training a first layer gives no gradient for its input, and its kernel takes another path then.
            audit = audit_gradient(side, differentiate, call, trained)
        region = regions[call.index]
        if audit.result == "not judged":
            unjudged += 1
            if region.result == "rounding":
                regions[call.index] = replace(region, result="not judged", reason=f"its gradient: {audit.detail}")
        elif audit.result != "clean":
            findings.append(_finding(capture.environment["framework"], call, audit))
    notes = []
    if not calls or 0 < unjudged == len(sound):
        why = "none could be held against the reference" if calls else "no call's operands take one"
        notes.append(Finding("unexplained", f"No gradient was judged: {why}.", phase="backward", kind=DOUBT))
    whole = replace(forward, regions=tuple(regions)).overlaid(Part((), tuple(findings), tuple(notes)))
    first = {finding.a: finding for finding in reversed(findings)}
    return replace(whole, findings=(*forward.findings, *(x for x in findings if first[x.a] is x)))


def _finding(framework: str, call: Call, audit: GradientAudit) -> Finding:
    name, custom = short_name(call.place.op), audit.result == "custom"
    if custom:
        message = f"The custom backward of {call.place.op.removesuffix('.apply')} is not the derivative of its forward."
        fix = "Correct its backward(). If that is meant, as in a straight-through estimator, accept this finding."
    else:
        owner = framework.replace("paddle", "Paddle")
        message = f"{owner}'s {name} gives a wrong gradient for its {audit.operand}: not the derivative of its result."
        fix = f"Write {name} out in simpler calls, and report the bug to the framework."
    return Finding(
        "definition" if custom else "kernel",
        sentence(message),
        call.place,
        phase="backward",
        side="a",
        fix=fix,
        evidence=audit.detail,
        kind=f"{call.place.op} {audit.operand}",
        region=call.index,
    )
