"""Two loops take other losses of equal outputs."""

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.gradients.witnesses import LossesDiffer


def recognise(context: Context[LossesDiffer]) -> Explanation | None:
    witness = context.witness
    return Explanation(
        "The models give equal outputs, and the loops send other gradients back: their losses or labels differ.",
        *witness.places,
        fix="Compare the losses' arguments and the labels. A loss that the model returns is judged call by call.",
        evidence=f"Apart from a common factor, the gradients differ by {witness.relative:.2g} of their size.",
    )
