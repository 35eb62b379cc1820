"""Hold each call's gradient against the derivative of its result, and the model's own gradients against its calls'."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from onnxdiff.core.capture import Call
from onnxdiff.core.claims import GRADIENTS, MODEL_GRADIENTS, Agrees, Claim, Differs, Unknown, Witness
from onnxdiff.core.converter import Traits
from onnxdiff.core.draws import upstream_gradients
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit, audit_gradient, gradient_carriers
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.whole_pass import BackwardCrash, UnrecordedGradient, against_calls
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.single.invariants import Inconsistent, frozen_against_trained


@dataclass(frozen=True, eq=False)
class GradientAuditFails(Witness):
    side: Evaluator
    call: Call
    audit: GradientAudit
    trained: Sequence[int]
    """The positions of the operands that took a gradient."""
    traits: Sequence[Traits] = ()
    """How they lay in memory, where that is known to matter."""

    @property
    def fault(self) -> str:
        return f"the gradient for {self.audit.operand}"


def check_gradients(side: Evaluator, forward: Result, progress: Callable[[str], None]) -> Result:
    """A call whose result is wrong is a finding already, and is not looked at again."""
    capture = side.capture
    carriers = gradient_carriers(capture)
    trained = {name for name, value in capture.values.items() if value.requires_grad}
    chosen = [call for call in capture.calls if forward.regions[call.index].result != "ignored"]
    calls = [call for call in chosen if not carriers.isdisjoint(call.inputs)]
    wrong = {claim.region for claim in forward.claims if isinstance(claim.status.witness, Inconsistent)}
    sound = [x for x in calls if side.audits[x.index].result not in ("kernel", "precision") and x.index not in wrong]
    claims, unjudged = [], {}
    for call in sound:
        progress(f"Auditing the gradients: {call.index / len(capture.calls):.0%}")
        status = gradient_status(side, call, carriers)
        if isinstance(status, Agrees) and set() < trained.intersection(call.inputs) < carriers.intersection(
            call.inputs
        ):
            # In training a first layer gives no gradient for its input, and its kernel takes another path then.
            status = gradient_status(side, call, trained)
        if isinstance(status, Unknown):
            unjudged[call.index] = f"its gradient: {status.reason}"
        elif isinstance(status, Differs):
            claims.append(Claim((GRADIENTS,), status, "backward", call.index))
    result = Result(tuple(claims), unjudged=unjudged)
    if not calls or 0 < len(unjudged) == len(sound):
        why = "none could be held against the reference" if calls else "no call's operands take one"
        return result + unknown(GRADIENTS, f"No gradient was judged: {why}.", "backward")
    return result + claimed(Claim((GRADIENTS,), Agrees("the other calls give their derivatives"), "backward"))


def gradient_status(side: Evaluator, call: Call, wanted: Container[str]) -> Agrees | Differs | Unknown:
    """The derivative decides. Where it cannot, the gradient must at least not depend on which operands are frozen."""
    audit = audit_gradient(side, call, wanted)
    if audit.result == "clean" and not audit.missing:
        return Agrees("it is the derivative")
    if audit.result in ("clean", "not judged") and (witness := attempt(frozen_against_trained, side, call, wanted)):
        return Differs(witness)
    if audit.result == "not judged":
        return Unknown(audit.detail)
    if audit.result == "clean":
        return Agrees("the operands that get a gradient get the derivative")
    trained = [at for at, name in enumerate(call.inputs) if name in wanted]
    return Differs(GradientAuditFails(side, call, audit, trained))


def check_model_gradients(side: Side, evaluator: Evaluator, selection: Selection) -> Result:
    """A gradient hook is no call. Nor is a custom backward whose `apply` was bound before onnxdiff listened."""
    capture, upstream = evaluator.capture, upstream_gradients(evaluator.capture)
    if not upstream or not any(value.requires_grad and value.kind == "parameter" for value in capture.values.values()):
        return claimed(Claim((MODEL_GRADIENTS,), Agrees("no parameter takes a gradient"), "backward"))
    if not side.live:
        return claimed(Claim((MODEL_GRADIENTS,), Unknown("only a live model has one"), "backward"))
    owner = evaluator.framework.title
    status = attempt(lambda: against_calls(evaluator, "a", owner, side.gradients(upstream), upstream, selection))
    if isinstance(status, Failed) and status.crashed:
        status = Differs(BackwardCrash("a", owner, evaluator, status.reason))
    elif isinstance(status, Failed):
        message = f"The model's own backward pass was not checked, so a gradient hook would not show: {status.reason}."
        return unknown(MODEL_GRADIENTS, message, "backward")
    place = status.witness.place if isinstance(status.witness, UnrecordedGradient) else None
    region = next((call.index for call in capture.calls if call.place == place), None)
    return claimed(Claim((MODEL_GRADIENTS,), status, "backward", region))
