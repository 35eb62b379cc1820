"""The two models were initialised apart, and neither was given the other's weights."""

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.weights import IndependentStart


def recognise(context: Context[IndependentStart]) -> Explanation | None:
    witness = context.witness
    return Explanation(
        f"The two models were initialised independently: {witness.unequal} of {witness.paired} paired weights differ, "
        "and no layer's have anything in common. Everything else was judged as if they were equal.",
        witness.first.a.call.place,
        witness.first.b.call.place,
        cause="weights",
        fix="Pass --sync-weights to copy b's weights into a, or load one checkpoint into both. "
        "--init compares the distributions that they were drawn from.",
    )
