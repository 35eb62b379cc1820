"""Rounding pushes one side over an edge, into NaN or Inf."""

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.diagnose.notes.nonfinite import nonfinite_notes
from onnxdiff.verify.forward import OneSidedNonfinite


def recognise(context: Context[OneSidedNonfinite]) -> Explanation | None:
    models, side = context.witness.models, context.witness.side
    note = next(nonfinite_notes(models.graphs[side], side, models.name(side)))
    message = (
        f"{note.message} The other side has a number there. The calls agree on equal input, so rounding pushed this "
        "side over an edge."
    )
    fix = "Keep this call's operands away from the edge, with a clip or an epsilon."
    return on_one_side(side, note.at(side), message, cause="unexplained", fix=fix)
