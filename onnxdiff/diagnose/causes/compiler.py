"""A layer gives another result once it is compiled."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.text import listed
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.single.compiled import CompiledDiffers


def recognise(context: Context[CompiledDiffers]) -> Explanation | None:
    witness = context.witness
    compiler, judged, calls = witness.compiler, witness.judged, witness.calls
    message = f"Under {compiler}, {judged.layer} gives another result than eagerly, by more than rounding allows."
    if judged.inner:
        message += " None of its layers is found to differ when compiled alone, which leaves its own calls and fusion."
    own = list(dict.fromkeys(short_name(call.place.op) for call in calls if call.place.module == judged.path))
    return Explanation(
        message,
        witness.place,
        cause="kernel",
        side="a",
        fix="Leave this layer out of compilation or try another version, and report the bug to the compiler's makers.",
        evidence=judged.detail + (f"\nIts own calls: {listed(own, 8)}." if own and len(calls) > 1 else ""),
        kind=f"compiled {judged.layer}",
    )
