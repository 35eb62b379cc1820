"""Place a finding about gradients, and give its evidence."""

from dataclasses import replace

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import alike
from onnxdiff.core.report import SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.evaluation.gradient_audit import GradientAudit, audit_gradient, gradient_carriers
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.gradients.witnesses import GradientsDiffer, GradientWitness


def at_call(
    witness: GradientWitness, side: SideName, call: Call | None, message: str, fix: str | None = None
) -> Explanation:
    """At this call, and on the other side at the call that is most like it."""
    other = opposite(side)
    counterparts = [each for each in witness.calls(other) if call and alike(call, each)]
    places = {side: place_of(call), other: place_of(counterparts[-1] if counterparts else last_call(witness, other))}
    evidence = None
    if isinstance(witness, GradientsDiffer):
        worst = max(witness.found, key=lambda each: each.relative)
        evidence = (
            f"In the gradient of {worst.pair.a.piece.parameter if worst.pair else 'the input'}: {worst.description}"
        )
    found = Explanation(sentence(message), places["a"], places["b"], fix=fix, evidence=evidence, kind=message)
    return replace(found, blamed=(side, call.index)) if call else found


def last_call(witness: GradientWitness, side: SideName) -> Call | None:
    """The last that computes, if one does."""
    calls = witness.calls(side)
    return next(reversed([call for call in calls if witness.models.graphs[side].computes(call)] or calls), None)


def audit_of(witness: GradientWitness, side: SideName, call: Call) -> GradientAudit:
    evaluator = witness.models.sides[side]
    return audit_gradient(evaluator, call, gradient_carriers(evaluator.capture))
