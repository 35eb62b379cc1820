"""Only one side trains a weight."""

from dataclasses import replace

from onnxdiff.core.report import SIDES, opposite
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, name = context.witness, context.witness.models.name
    for side in SIDES:
        if uses := witness.frozen(side):
            names = ", ".join(dict.fromkeys(use.piece.parameter for use in uses))
            message = f"{name(side)} keeps {names} frozen, and {name(opposite(side))} does not."
            fix = "Train the same parameters on both sides: check stop_gradient, trainable and requires_grad."
            return replace(at_call(witness, side, uses[0].call, message, fix), kind=f"frozen {side}", evidence=None)
    return None
