"""The two loops clip the gradients differently."""

from onnxdiff.core.arrays import norm
from onnxdiff.core.capture import Clipping
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.given import GivenDiffer

_LEAST_SCALE = 16  # A smaller factor after clipping is more likely a division by the calls or the ranks.


def recognise(context: Context[GivenDiffer]) -> Explanation | None:
    witness, names = context.witness, [context.witness.models.name(side) for side in SIDES]
    for side, name in zip(SIDES, names, strict=True):
        update, pressure = witness[side].update, witness[side].pressure or 0.0
        if (own := update.clipping) and own.by == "global norm" and pressure > 1:
            shrunk = own.limit / (norm(update.gradients.values()) or own.limit)
            if shrunk > _LEAST_SCALE and witness.gap > witness.limit:
                message = f"{name} clips the gradients while they are scaled, and then divides them by {shrunk:.5g}."
                fix = "Call scaler.unscale_(optimizer) before clipping."
                return on_one_side(side, own.place, sentence(message), fix=fix)
    a, b = (each.update.clipping for each in witness)
    if (a and (a.by, a.limit)) == (b and (b.by, b.limit)):
        return None
    acts = any(each.pressure is None or each.pressure > 1 for each in witness if each.update.clipping)
    if not (a and b) and witness.gap > witness.limit and not acts:
        return None
    message = f"The clipping differs: {names[0]} {_words(a)}, and {names[1]} {_words(b)}."
    if witness.gap <= witness.limit:
        message += " The gradients of this step do not show it."
    places = [each.update.clipping.place if each.update.clipping else each.update.place for each in witness]
    return Explanation(message, *places, fix="Clip in the same way and to the same limit in both loops.")


def _words(clipping: Clipping | None) -> str:
    if clipping is None:
        return "calls none of its framework's clipping functions"
    return f"limits the {clipping.by} to {clipping.limit:.6g} with {short_name(clipping.place.op)}"
