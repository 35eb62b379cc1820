"""Something that is no call changes a gradient, as a hook does."""

from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.whole_pass import UnrecordedGradient


def recognise(context: Context[UnrecordedGradient]) -> Explanation | None:
    witness, apart = context.witness, context.witness.apart
    return on_one_side(
        witness.side,
        witness.place,
        sentence(
            f"{witness.owner}'s own backward pass gives {apart.name} another gradient than its recorded calls do."
        ),
        cause="unexplained",
        fix="Look for a gradient hook, a custom backward, or a write to a view or to a tensor's data, on this "
        "weight or after it. If it is meant, accept this finding.",
        evidence=f"They differ by up to {apart.largest:.3g}, at a scale of {apart.scale:.3g}.",
    )
