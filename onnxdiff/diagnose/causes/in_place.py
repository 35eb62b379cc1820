"""Find a write in place that only one side makes, and that a later call sees under another name."""

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import writes_in_place
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.known.rules import applied, rules_for, side_of
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.model_pair import ModelPair


def recognise(context: RegionContext) -> Explanation | None:
    """One side reads a tensor as it is after the write, where the other reads what it held before."""
    models, region, aligned = context.models, context.region, context.aligned
    for side in SIDES if aligned.same_spelling or aligned.only_moves else ():
        other = opposite(side)
        theirs = {models.regions[index].subgraph(side).output for index in region.subgraph(other).feeds.values()}
        for (reader, value), source in region.subgraph(side).feeds.items():
            writer = _writer(models, side, value, theirs)
            counterpart = models.graphs[other].producer.get(models.regions[source].subgraph(other).output)
            if writer is None or (counterpart and writes_in_place(counterpart)):
                continue
            call = None if reader is None else models.sides[side].capture.calls[reader]
            seen = f"{short_name(call.place.op)} at {short_location(call.place)}" if call else "output"
            name, own, port = short_name(writer.place.op), models.name(side), models.name("a")
            message = (
                f"{own}'s {name} writes in place, so its {seen} gets the changed tensor. "
                f"{sentence(models.name(other))} uses the value from before the write there."
            )
            fix = f"Make {port}'s {name} give a new tensor, or keep a clone of the old one."
            if side == "b":
                fix = f"Write in place in {port} too, or pass the result of this call on in place of its operand."
            places = {side: writer.place, other: place_of(counterpart)}
            finding = Explanation(sentence(message), places["a"], places["b"], fix=fix)
            operator = counterpart is not None and counterpart.place.op.endswith("__")
            rules = rules_for(models, "in place", label(writer.place.op)) if operator else []
            if rules and side == side_of(models, "torch"):
                return applied(rules[0], models, finding)
            return finding
    return None


def _writer(models: ModelPair, side: SideName, value: str, older: set[str]) -> Call | None:
    """The call that turned one of the older values into this one, by writes in place alone."""
    while (call := models.graphs[side].producer.get(value)) and call.inputs and writes_in_place(call):
        if (value := call.inputs[0]) in older:
            return call
    return None
