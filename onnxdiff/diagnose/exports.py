"""Word a difference between a model and its own export as a fault of the export."""

from collections.abc import Iterator
from dataclasses import replace

from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import listed
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.fixes import is_node
from onnxdiff.diagnose.from_data import read_before, read_words
from onnxdiff.diagnose.sources import is_in_loop
from onnxdiff.verify.alignment import AlignedCalls
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.replacements import Fix

# The first opset in which an operator can do all that the frameworks' own do, and what it lacks before.
_OPSETS = {
    "Resize": (11, "has no half-pixel coordinates and cannot align corners"),
    "Upsample": (11, "has no half-pixel coordinates and cannot align corners"),
    "Softmax": (13, "normalises over all the axes from the given one on"),
    "LogSoftmax": (13, "normalises over all the axes from the given one on"),
    "MaxPool": (10, "has no ceil_mode and no dilation"),
    "AveragePool": (10, "has no ceil_mode"),
    "ScatterElements": (16, "has no reduction"),
    "ScatterND": (16, "has no reduction"),
}
_ACCUMULATING = ("indexadd", "scatteradd", "scatterndadd", "scatterreduce", "indexreduce")
_PRODUCERS = ("torch", "paddle", "onnxdiff", "tf2onnx", "keras")
_ANOTHER_WAY = "Write these calls another way, or export with another exporter or a newer opset."


def export_side(models: ModelPair) -> SideName | None:
    """The side that is a file, if the other may have been exported to it."""
    files = [side for side in SIDES if any(map(is_node, models.graphs[side].calls))]
    if len(files) != 1:
        return None
    producer = models.sides[files[0]].capture.environment.get("producer", "").lower()
    # A port may be compared with the export of its original.
    others = set(_PRODUCERS) - {models.sides[opposite(files[0])].framework.name}
    return None if any(name in producer for name in others) else files[0]


def for_export(models: ModelPair, aligned: AlignedCalls, fix: Fix | None, plain: Explanation) -> Explanation:
    """`plain` as it is, unless one side is a file that the other may have been exported to.

    No fix edits the model's numbers.
    """
    if (file := export_side(models)) is None:
        return plain
    why, advice = next(_reasons(models, aligned, fix, file), (plain.message, _ANOTHER_WAY))
    message = f"The export does not compute what the model does here. {why}"
    return replace(plain, message=message, fix=advice, verified=False, kind=f"{message} {advice}")


def _reasons(models: ModelPair, aligned: AlignedCalls, fix: Fix | None, file: SideName) -> Iterator[tuple[str, str]]:
    model = opposite(file)
    nodes, calls = aligned.calls(file), aligned.calls(model)
    opset = int(models.sides[file].capture.environment.get("opset") or 0)
    read = read_before(models, aligned, model)
    if fix and fix.side == model and fix.call.follows_readout and float in map(type, fix.arguments.values()):
        seen = f" ({read_words(models, model, read)})" if read else ""
        yield (
            f"The model's {short_name(fix.call.place.op)} takes a number that Python read from a tensor{seen}. The "
            f"file has {next(iter(fix.arguments.values())):.6g} there: tracing froze what its example input gave.",
            "Keep the value a tensor, without item(), float() or numpy(), and export again.",
        )
    for axis, length in _dynamic_lengths(models, file).items():
        if fix and fix.side == model and length in map(fix.call.arguments.get, fix.arguments.keys() - {"dim", "axis"}):
            yield (
                f"The model's {short_name(fix.call.place.op)} takes {length}, the length of the axis {axis}. The file "
                f"has {next(iter(fix.arguments.values()))} there: tracing froze the size of its example input.",
                "Take the size from x.shape, without int() or len(), and export again.",
            )
    for node in nodes:
        name = short_name(node.place.op)
        needed, lack = _OPSETS.get(name, (0, ""))
        if 0 < opset < needed and not (fix and fix.side == file):
            yield f"The file has opset {opset}, whose {name} {lack}.", f"Export again with opset {needed} or later."
        reduces = any(
            label(call.place.op) in _ACCUMULATING
            or call.arguments.get("accumulate")
            or call.arguments.get("reduce") not in (None, "assign")
            for call in calls
        )
        if name.startswith("Scatter") and reduces and node.arguments.get("reduction", "none") == "none":
            yield (
                f"Its {name} has no reduction and overwrites, where the model's {call_names(calls)} combines values.",
                "Export again with opset 18 or later, which has the reductions, and with a newer exporter.",
            )
        if node.arguments.get("training_mode") or (name == "Dropout" and node.random):
            yield f"Its {name} is in train mode.", "Call eval() on the model, and export again."
    for call in calls:
        if models.sides[model].audits[call.index].result == "exporter":
            name = short_name(call.place.op)
            yield (
                f"The exporter writes {name} wrongly with these arguments and sizes, also as a call alone.",
                f"Write {name} in calls that export rightly, or try another version of the exporter.",
            )
    if any(call.arguments.get("training") is True for call in calls):
        yield (
            f"The model's {call_names(calls)} ran in train mode, and exporters write the eval mode.",
            "Compare in eval mode. A functional call needs training=self.training for that.",
        )
    if read and not isinstance(read[1], float):
        yield (
            f"Python looked at the data just before ({read_words(models, model, read)}), and a traced file keeps the "
            f"path of its example input. The model calls {call_names(calls)}, and the file "
            f"{call_names(nodes) or 'nothing'}.",
            "Write the branch with where() or cond(), or the loop with tensors, and export again.",
        )
    yield from _frozen(models, aligned, model)


def _dynamic_lengths(models: ModelPair, file: SideName) -> dict[str, int]:
    capture = models.sides[file].capture
    shapes = [capture.values[name].shape for name in capture.inputs.values()]
    return {name: shapes[position][axis] for name, ((position, axis), *_) in capture.dynamic_axes.items()}


def _frozen(models: ModelPair, aligned: AlignedCalls, model: SideName) -> Iterator[tuple[str, str]]:
    """What Python held as plain numbers while the model was traced."""
    capture, lone = models.sides[model].capture, aligned.unmatched(model)
    for readout in capture.readouts if lone else ():
        value = capture.tensors[readout.value]
        if value.size > 1 and lone[0].index - 1 <= readout.before_call <= lone[-1].index:
            yield (
                f"Python read a tensor's values at {short_location(readout.place)}, here "
                f"{listed(value.ravel().tolist())}. Tracing froze those of the example input, as it does with lengths.",
                "Keep them a tensor, without tolist() or numpy(), and export again.",
            )
    sizes = {size for name in capture.inputs.values() for size in capture.values[name].shape}
    for call in lone:
        rounds = capture.places.count(call.place)
        if rounds > 1 and rounds in sizes and is_in_loop(call.place):
            yield (
                f"The model runs {short_name(call.place.op)} at {short_location(call.place)} {rounds} times, as many "
                "as an axis of its input is long. Tracing unrolls such a loop, and froze its example input's count.",
                "Replace the Python loop with calls on the whole tensor, and export again.",
            )
