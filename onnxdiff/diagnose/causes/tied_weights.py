"""Only one side uses one parameter in two layers."""

from dataclasses import replace

from onnxdiff.core.report import opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.gradients.witnesses import SharedWeight
from onnxdiff.verify.weights import OneSidedTie

_TIE_ALIKE = "Tie them on both sides or on neither (tie_word_embeddings)."


def recognise(context: Context[OneSidedTie | SharedWeight]) -> Explanation | None:
    witness = context.witness
    if isinstance(witness, OneSidedTie):
        found = describe_tie(witness)
        return replace(found, message=f"{found.message} They are equal now, and training would part them.")
    side, other, last = witness.side, opposite(witness.side), witness.pairs[-1]
    apart = " and ".join(pair[other].piece.parameter for pair in witness.pairs)
    message = (
        f"{witness.models.name(side)} shares {last[side].piece.parameter} between layers, and so sums their "
        f"gradients. {witness.models.name(other)} trains {apart} apart."
    )
    fix = "Tie these weights on both sides, or on neither."
    return Explanation(sentence(message), last.a.call.place, last.b.call.place, fix=fix)


def describe_tie(tie: OneSidedTie) -> Explanation:
    side, other, pair = tie.side, opposite(tie.side), tie.pair
    message = (
        f"Only {tie.models.name(side)} ties these weights: it uses {pair[side].piece.parameter} here too, where "
        f"{tie.models.name(other)} has {pair[other].piece.parameter} apart from {tie.earlier[other].piece.parameter}."
    )
    return Explanation(message, pair.a.call.place, pair.b.call.place, fix=_TIE_ALIKE, kind=_TIE_ALIKE)
