"""The message and the fix for a gradient that is cut, narrowed or wrong."""

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SideName, opposite
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import GradientAudit
from onnxdiff.judge.operands import value_name
from onnxdiff.judge.training.groups import Group
from onnxdiff.reference import formats

WRITE_OUT = "Write {} out in simpler calls, and report the bug to the framework."
CUTTERS = ("detach", "stopgradient", "data")


def cut_words(group: Group, side: SideName, call: Call) -> tuple[str, str]:
    models, name, detaches = group.context.models, short_name(call.place.op), label(call.place.op) in CUTTERS
    silent = f"its {name} passes none back, as under no_grad or after a trip through NumPy"
    how = f"only {models.name(side)} calls {name}" if detaches else silent
    message = f"{models.name(side)} cuts the gradient here, and {models.name(opposite(side))} does not: {how}."
    if side == "a":
        return message, f"Remove the detach, stop_gradient or no_grad from {models.name('a')}."
    value = f"its counterpart of the result of {name} at {short_location(call.place)}"
    for region in group.regions if detaches else ():
        if (source := region.b.feeds.get((call.index, call.inputs[0]))) is not None:
            own = models.regions[source].a.output
            value = value_name(models, "a", own) + _which_call(models.graphs["a"], own)
    return message, f"Call detach() in {models.name('a')} too, on {value}."


def _which_call(graph: Graph, value: str) -> str:
    """One line can run a layer on several inputs."""
    maker = graph.producer.get(value)
    runs = [call.index for call in graph.capture.calls if maker and call.place == maker.place]
    return f", in call {runs.index(maker.index) + 1} of the {len(runs)} there" if maker and len(runs) > 1 else ""


def narrow_gradient_words(owner: str, side: Evaluator, call: Call, audit: GradientAudit) -> tuple[str, str]:
    assert audit.precision is not None
    op, name = call.place.op, formats.FORMAT_NAMES[audit.precision]
    message = f"{owner} ran the backward pass of {short_name(op)} in {name}."
    return message, side.framework.full_precision(op, audit.precision)


def wrong_gradient_words(owner: str, call: Call, audit: GradientAudit) -> tuple[str, str]:
    name = short_name(call.place.op)
    message = f"{owner}'s {name} gives a wrong gradient for its {audit.operand}: not the derivative of its result."
    return message, WRITE_OUT.format(name)
