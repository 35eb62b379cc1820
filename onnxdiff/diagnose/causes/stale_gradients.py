"""One loop does not clear the gradients between its steps."""

from onnxdiff.core.report import SIDES, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.given import GivenDiffer


def recognise(context: Context[GivenDiffer]) -> Explanation | None:
    witness = context.witness
    for side in SIDES:
        own = witness[side].update
        if own.stale and not witness[opposite(side)].update.stale and witness.gap > witness.limit:
            name = witness.models.name(side)
            message = f"{name}'s loop does not clear the gradients, so this step also gets those of earlier steps."
            fix = "Call the optimizer's zero_grad() in torch, or clear_grad() in Paddle, after each step."
            return on_one_side(side, own.place, sentence(message), fix=fix)
    return None
