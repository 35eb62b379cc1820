"""One side cuts the gradient, by a detach, under no_grad or on a trip through NumPy."""

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import CUTTERS, label, short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SideName, opposite
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.gradients import at_call
from onnxdiff.diagnose.operands import value_name
from onnxdiff.verify.gradients.witnesses import GradientsDiffer


def recognise(context: Context[GradientsDiffer]) -> Explanation | None:
    witness, earlier = context.witness, context.shared.cuts
    if witness.cut is None:
        return None
    side, call = witness.cut
    found = None
    if label(call.place.op) not in CUTTERS:
        # A block under no_grad is one mistake, however many calls it holds.
        sources = [source for region in witness.regions for source in region.sources]
        found = next((earlier[side, index] for index in sources if (side, index) in earlier), None)
    found = found or at_call(witness, side, call, *_words(witness, side, call))
    earlier.update({(side, region.index): found for region in witness.regions})
    return found


def _words(witness: GradientsDiffer, side: SideName, call: Call) -> tuple[str, str]:
    models, name, detaches = witness.models, short_name(call.place.op), label(call.place.op) in CUTTERS
    silent = f"its {name} passes none back, as under no_grad or after a trip through NumPy"
    how = f"only {models.name(side)} calls {name}" if detaches else silent
    message = f"{models.name(side)} cuts the gradient here, and {models.name(opposite(side))} does not: {how}."
    if side == "a":
        return message, f"Remove the detach, stop_gradient or no_grad from {models.name('a')}."
    value = f"its counterpart of the result of {name} at {short_location(call.place)}"
    for region in witness.regions if detaches else ():
        if (source := region.b.feeds.get((call.index, call.inputs[0]))) is not None:
            own = models.regions[source].a.output
            value = value_name(models, "a", own) + _which_call(models.graphs["a"], own)
    return message, f"Call detach() in {models.name('a')} too, on {value}."


def _which_call(graph: Graph, value: str) -> str:
    """One line can run a layer on several inputs."""
    maker = graph.producer.get(value)
    runs = [call.index for call in graph.capture.calls if maker and call.place == maker.place]
    return f", in call {runs.index(maker.index) + 1} of the {len(runs)} there" if maker and len(runs) > 1 else ""
