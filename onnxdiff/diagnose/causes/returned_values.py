"""Only one side returns something, or the two return other Python values."""

from dataclasses import replace

from onnxdiff.core.mode import output_name
from onnxdiff.core.report import SIDES
from onnxdiff.core.text import cut, listed
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.literals import LiteralsDiffer
from onnxdiff.verify.outputs import LoneOutputs


def recognise(context: Context[LoneOutputs | LiteralsDiffer]) -> Explanation | None:
    witness, models = context.witness, context.witness.models
    if isinstance(witness, LoneOutputs):
        side, names = witness.side, [output_name(pair.path) for pair in witness.pairs]
        place = place_of(models.graphs[side].producer.get(witness.pairs[0][side] or ""))
        message = f"Only {models.name(side)} returns {listed(names, 4)}."
        return replace(on_one_side(side, place, message, fix=_return_alike(names[0])), side=None)
    names = [about.name for about, _, _ in witness.unequal]
    if witness.only:
        message = f"Only {models.name(witness.only)} returns the text {listed(names, 4)}."
        return Explanation(message, fix=_return_alike(names[0]))
    values = zip(SIDES, witness.unequal[0][1:], strict=True)
    own, other = (f"{models.name(side)} has {cut(repr(value), 80)}" for side, value in values)
    message = f"The two sides differ in {listed(names, 4)}: {own} where {other}."
    if not context.differs:
        return Explanation(message, cause="unexplained")
    return Explanation(message, fix="Compare the Python code that makes it. The tensors that it reads agree.")


def _return_alike(name: str) -> str:
    return f"Return the same values on both sides, or pass --ignore {name}."
