"""A backward kernel brings the process down."""

from onnxdiff.core.capture import Call
from onnxdiff.core.draws import seeded
from onnxdiff.core.graph import calls_behind
from onnxdiff.core.operations import short_name
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.whole_pass import BackwardCrash


def recognise(context: Context[BackwardCrash]) -> Explanation | None:
    witness, capture = context.witness, context.witness.evaluator.capture
    calls = reversed(calls_behind(capture, capture.outputs.values()))
    culprit = next((call for call in calls if _crashes(witness.evaluator, call)), None)
    where = f" in {short_name(culprit.place.op)}" if culprit else ""
    return on_one_side(
        witness.side,
        place_of(culprit),
        sentence(f"{witness.owner}'s backward pass crashes{where}, so this model cannot be trained."),
        cause="kernel",
        fix="Write that call out in simpler ones, and report the bug to the framework.",
        evidence=f"{sentence(witness.reason)}.",
    )


def _crashes(side: Evaluator, call: Call) -> bool:
    """Whether its backward pass crashes alone, when the same operands take a gradient as in the model."""
    values = side.capture.values
    ends = [name for name in call.outputs if values[name].requires_grad]
    upstream = (seeded(0, values[name].shape) for name in ends)
    request = BackwardPass.of(
        Program.of([call], ends), side.capture.tensors.__getitem__, lambda name: values[name].requires_grad, upstream
    )
    if not (ends and request.wanted):
        return False
    found = attempt(side.gradients, request)
    return isinstance(found, Failed) and found.crashed
