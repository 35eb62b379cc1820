"""The pieces of a batch count otherwise than in the other run, as in a mean of means."""

from onnxdiff.core.report import SIDES
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.given import GivenDiffer


def recognise(context: Context[GivenDiffer]) -> Explanation | None:
    witness = context.witness
    for side in SIDES:
        update = witness[side].update
        scales = update.accumulation.scales if update.accumulation else ()
        if scales and not witness.near(min(scales), max(scales)):
            weights = listed([f"{max(scales) / scale:.3g}" for scale in scales], 8)
            message = (
                f"{witness.models.name(side)}'s micro-batches or ranks count otherwise than the same samples do in the "
                f"other run, in the ratio {weights}. A mean of means over unequal numbers of tokens does that."
            )
            fix = "Sum the loss over each micro-batch, and divide by the number of tokens in the whole batch."
            return on_one_side(side, update.backward or update.place, sentence(message), fix=fix)
    return None
