"""Say which operand differs between two calls of one operation, and where it came from."""

import re

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import COMMUTATIVE, label, short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.verify.alignment import AlignedCalls, CallPair
from onnxdiff.verify.model_pair import ModelPair


def differing_weights(models: ModelPair, aligned: AlignedCalls) -> tuple[CallPair, str, str] | None:
    """A layer with other sizes, or with a weight that the other lacks. Its padding and the like only follow that."""
    port = models.name("a")
    for call_pair in aligned.call_pairs if aligned.same_spelling else ():
        name = short_name(call_pair.a.place.op)
        shapes = {side: _weight_shapes(models, side, call_pair[side]) for side in SIDES}
        a, b = (list(shapes[side].get("weight", ())) for side in SIDES)
        if label(name).startswith("conv") and a and b and a[2:] != b[2:]:
            message = sentence(f"{port} has kernel_size={a[2:]} where {models.name('b')} has kernel_size={b[2:]}.")
            more = {key: value for each in call_pair.differences for key, value in each.correction("a").items()}
            arguments = ", ".join(f"{key}={value!r}" for key, value in {"kernel_size": b[2:], **more}.items())
            return call_pair, message, f"Build {port}'s {name} with {arguments}."
        # An operator's operand can be a buffer on one side and a plain tensor on the other.
        for side in SIDES if len(call_pair.a.inputs) != len(call_pair.b.inputs) else ():
            extra = " and ".join(sorted(shapes[side].keys() - shapes[opposite(side)].keys()))
            if extra and len(shapes[side]) > len(shapes[opposite(side)]):
                advice = f"Build {port}'s {name} {'without' if side == 'a' else 'with'} a {extra}."
                owner = f"{models.name(side)}'s {short_name(call_pair[side].place.op)}"
                return call_pair, f"Only {owner} has a {extra}.", advice
        for pair in models.weights:
            if pair.a.call is call_pair.a and pair.layout is None:
                message = f"The layers' weights differ in shape: {list(pair.a.piece.shape)} against "
                message += f"{list(pair.b.piece.shape)}."
                groups = next((each for each in call_pair.differences if each.meaning == "groups"), None)
                sizes = f"groups={groups.b.value}" if groups else f"the sizes of {models.name('b')}'s"
                return call_pair, message, f"Build {port}'s {name} with {sizes}."
    return None


def lone_weights(models: ModelPair, call_pair: CallPair) -> dict[str, SideName]:
    """The weights that only one side's layer has, such as a bias. No argument of the call shows them."""
    # ONNX packs all the weights of a recurrent layer into three.
    packed = any(call.place.op in ("onnx.LSTM", "onnx.GRU", "onnx.RNN") for call in call_pair)
    if packed or len(call_pair.a.inputs) == len(call_pair.b.inputs):
        return {}
    side: SideName = "a" if len(call_pair.a.inputs) > len(call_pair.b.inputs) else "b"
    call, other = call_pair[side], call_pair[opposite(side)]
    paired = {pair[side].piece.parameter for pair in models.weights}
    values = models.sides[side].capture.values
    return {
        role: side
        for role, name in zip(call.roles, call.inputs, strict=False)
        if values[name].kind == "parameter" and values[name].requires_grad
        if name not in paired and role not in other.roles
    }


def differing_operands(models: ModelPair, region: Region, aligned: AlignedCalls) -> tuple[str, str]:
    """The message and the advice for sides that make the same calls."""
    port, reference = (models.name(side) for side in SIDES)
    for call_pair in aligned.call_pairs:
        name = short_name(call_pair.a.place.op)
        a, b = (_origins(models, region, side, call_pair[side]) for side in SIDES)
        if len(a) != len(b) or a == b:
            continue
        if sorted(a) == sorted(b):
            if label(name) in COMMUTATIVE:
                continue
            return f"Both sides pass {name} the same operands, in another order.", f"Use {reference}'s order in {port}."
        # Only what enters the region is known to be equal or not. Its own calls may lay their results out otherwise.
        if unequal := [i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x not in b and y not in a and x and y]:
            own, other = (value_name(models, side, call_pair[side].inputs[unequal[0]]) for side in SIDES)
            role = f"operand {unequal[0] + 1} ({call_pair.a.roles[unequal[0]]})"
            message = f"Both sides call {name}, but on different values: {role} is {own} in {port}, and {other} in "
            return f"{message}{reference}.", f"Pass {port}'s {name} the counterpart of {reference}'s operand."
    last = aligned.call_pairs[-1]
    name = short_name(last.a.place.op)
    if models.has_other_sources(region):
        own, other = (source_name(models, region, side) for side in SIDES)
        message = f"Both sides call {name}, but on different values: {port} starts from {own}, and {reference} from "
        return f"{message}{other}.", "Check which tensors are passed to it."
    if last.a.fragment is None and last.b.fragment is None:
        return f"The two sides' {name} give other results on the same input.", "Compare the two implementations."
    if any(len(region.subgraph(side).calls) > 1 for side in SIDES):
        a_calls, b_calls = (", ".join(short_name(c.place.op) for c in region.subgraph(side).calls) for side in SIDES)
        message = f"From the same input, {port}'s {a_calls} and {reference}'s {b_calls} give other results."
        return message, f"Compare how the operands of {name} are arranged, and both frameworks' definitions of it."
    return f"Both sides call {name} and get other results on the same input.", "Compare both frameworks' definitions."


def source_name(models: ModelPair, region: Region, side: SideName) -> str:
    """A value that enters the region on this side, and if possible not on the other."""
    subgraph = region.subgraph(side)
    shared = {models.regions[index].b.output for index in region.subgraph(opposite(side)).feeds.values()}
    entering = sorted(subgraph.feeds.items(), key=lambda feed: models.regions[feed[1]].b.output in shared)
    return value_name(models, side, next((value for (_, value), _ in entering), subgraph.output))


def value_name(models: ModelPair, side: SideName, value: str) -> str:
    graph = models.graphs[side]
    array = graph.capture.tensors[value]
    if call := graph.producer.get(value):
        shown = f" ({array.item():.8g})" if array.size == 1 and array.dtype.kind in "fiu" else ""
        result = f"result [{call.outputs.index(value)}]" if len(call.outputs) > 1 else "the result"
        return f"{result} of {_maker(call)} at {short_location(call.place)}{shown}"
    if graph.capture.values[value].kind != "constant":
        return f"the {graph.capture.values[value].kind} {value.removeprefix('input:')}"
    return constant_words(array)


def _maker(call: Call) -> str:
    """A layer goes by its name in its parent, which is equal in all the blocks that repeat it."""
    name, own = short_name(call.place.op), re.search(r"[^.\d][^.]*(\.\d+)*$", call.place.module)
    return f"{own[0]} ({name})" if own and name[:1].isupper() else name


def constant_words(array: np.ndarray) -> str:
    shown = np.array2string(array.ravel(), precision=6, separator=", ", threshold=6, edgeitems=2)
    return f"a constant of shape {list(array.shape)} that holds {shown}"


def _weight_shapes(models: ModelPair, side: SideName, call: Call) -> dict[str, tuple[int, ...]]:
    return {
        role.strip("_").removeprefix("running_"): models.graphs[side].shape(value)
        for role, value in zip(call.roles, call.inputs, strict=True)
        if value in models.graphs[side].parameter_views
    }


def _origins(models: ModelPair, region: Region, side: SideName, call: Call) -> list[str]:
    """For each operand, text that is equal on both sides if the values are, and empty where that is not known."""
    graph, subgraph = models.graphs[side], region.subgraph(side)

    def origin(reader: Call, value: str) -> str:
        if (source := subgraph.feeds.get((reader.index, value))) is not None:
            return models.regions[source].b.output
        maker = graph.producer.get(value)
        if value in graph.parameter_views or (maker and maker.inputs):
            return ""
        array = graph.capture.tensors[value]
        return f"constant {hash(np.sort(array.astype(np.complex64), axis=None).tobytes())}"

    return [origin(call, value) for value in call.inputs]
