"""A call gives another result each time, on equal inputs."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.text import counted
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.repeats import Unsteady

_OWN_CODE = "If the call is your own, look for a race, uninitialised memory, kept state or an unseeded generator."


def recognise(context: Context[Unsteady]) -> Explanation | None:
    witness, rounding = context.witness, not context.differs
    size = "by no more than rounding" if rounding else "by more than rounding allows"
    fix, change = witness.framework.determinism, witness.change
    return on_one_side(
        witness.side,
        witness.place,
        f"The result of {short_name(witness.place.op)} changes from run to run on equal inputs, {size}.",
        cause="rounding" if rounding else "kernel",
        fix=fix if rounding else f"{fix} {_OWN_CODE}",
        evidence=f"It changed in {change.repeats} of {counted(witness.times, 'repeat')}. {change.description}",
        kind=f"{witness.side} {witness.place.op} unsteady",
    )
