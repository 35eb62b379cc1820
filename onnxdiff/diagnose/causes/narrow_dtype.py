"""One side casts values to 16 bits, or holds a table in them, and the other does not."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.casts import NarrowCast, NarrowTable, is_cast


def recognise(context: Context[NarrowCast | NarrowTable]) -> Explanation | None:
    return _cast(context.witness) if isinstance(context.witness, NarrowCast) else _table(context.witness)


def _cast(witness: NarrowCast) -> Explanation:
    models, region, side, cast, calls = witness.models, witness.region, witness.side, witness.cast, witness.calls
    graph, other = models.graphs[side], opposite(side)
    dtype = graph.capture.values[cast.outputs[0]].dtype
    computing = [call for call in calls if graph.computes(call) and not is_cast(call)]
    inside = f", and runs {call_names(computing)} in it" if computing else ""
    places = {side: cast.place, other: place_of(next(reversed(models.computing(region, other)), None))}
    message = sentence(f"{models.name(side)} casts to {dtype} here{inside}. {sentence(models.name(other))} does not.")
    return Explanation(
        message,
        places["a"],
        places["b"],
        cause="precision",
        side=side,
        fix="Cast alike on both sides, or pass --allow precision.",
        kind=message,
    )


def _table(witness: NarrowTable) -> Explanation:
    models, side, shown = witness.models, witness.side, witness.name.replace("input:", "input ")
    (a, b), last = (align_calls(models, region).suspects() for region in (witness.region, witness.end))
    where = short_name(call.place.op) if (call := last[0] or last[1]) else "the output"
    message = (
        f"{models.name(side)} holds {shown} in {models.recast[side, witness.name]}. That rounding grows to "
        f"{witness.divergence.relative:.2g} of the values' size in {where}, also when all else is computed in float64."
    )
    return Explanation(
        sentence(message),
        place_of(a),
        place_of(b),
        cause="precision",
        side=side,
        fix=f"Keep {shown} in float32. Casting a whole model rounds its tables too.",
        evidence=witness.divergence.evidence,
    )
