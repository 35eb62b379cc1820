"""A model keeps something between steps that makes its later steps differ."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.updates.later import LaterPassDiffers


def recognise(context: Context[LaterPassDiffers]) -> Explanation | None:
    witness, models, step = context.witness, context.witness.models, context.witness.step
    losses = [witness.passes[side][step].loss for side in SIDES]
    evidence = f"The losses of step {step + 1} are {losses[0]:.8g} and {losses[1]:.8g}."
    if pair := witness.state:
        message = f"{pair.a.piece.parameter} is not trained, and its two values diverge by step {step + 1}."
        for side in SIDES:
            if pair[side].piece.parameter not in witness.passes[side][step].state:
                own, other = models.name(side), models.name(opposite(side))
                message = sentence(f"{own} never updates {pair[side].piece.parameter}, and {other} does between steps.")
        fix = "Update it in the same way and at the same time on both sides."
        return Explanation(message, pair.a.call.place, pair.b.call.place, fix=fix, evidence=evidence)
    message = f"From step {step + 1} the two models give other losses or gradients on the same weights."
    if not context.differs:
        message = f"Step {step + 1} was not judged: it differs, and random draws or a kink may be why."
    fix = "Compare what the models keep between calls, such as a counter, a cache or an annealed weight."
    a, b = map(witness.own_numbers, SIDES)
    if not (a or b):
        return Explanation(message, cause="unexplained", fix=fix, evidence=evidence)
    for side, numbers in zip(SIDES, (a, b), strict=True):
        for place, name, value in numbers[:1]:
            message += f" In {models.name(side)}, {short_name(place.op)} has come to get {name}={value:.8g}."
    return Explanation(message, a[0][0] if a else None, b[0][0] if b else None, fix=fix, evidence=evidence)
