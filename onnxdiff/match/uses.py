"""The places where a graph uses its parameters."""

import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, made_of, passes_on
from onnxdiff.core.layout import squeezed
from onnxdiff.core.operations import label
from onnxdiff.match.orientation import is_used_transposed
from onnxdiff.match.slices import WeightSlice, picked_member, pieces_of
from onnxdiff.recording.derivative import PATH

# In the order that they act in, so that one fused call lists them as its written-out form does.
KINDS = ("table", "matrix", "mean", "variance", "scale", "shift", "other")

_KIND_BY_NAME = {
    "mean": "mean",
    "running_mean": "mean",
    "variance": "variance",
    "running_var": "variance",
    "bias": "shift",
}
_KIND_BY_LABEL = {"embedding": "table", "add": "shift", "sub": "mean", "mul": "scale", "div": "variance"}


@dataclass(frozen=True, eq=False)
class Use:
    call: Call
    piece: WeightSlice
    kind: str

    @property
    def mixes_features(self) -> bool:
        return self.kind in ("matrix", "table")


def uses_by_call(graph: Graph) -> dict[int, list[Use]]:
    return widen_excerpts(graph, exact_uses(graph))


def exact_uses(graph: Graph) -> dict[int, list[Use]]:
    found: dict[int, list[Use]] = {}
    picked = {call.outputs[0] for call in graph.calls if call.outputs and picked_member(graph, call) is not None}
    views = made_of(graph.calls, graph.parameter_views | picked, passes_on)
    for call in graph.calls:
        if views.issuperset(call.outputs):
            continue
        ranked = [
            (_recurrent_rank(role), KINDS.index(use.kind), use)
            for position, role in enumerate(call.roles)
            if call.inputs[position] in views and role != "num_batches_tracked"
            # A gradient call reads the parameters of the calls that it goes back through, again.
            if not role.startswith(PATH)
            for piece in pieces_of(graph, call, position)
            if (use := Use(call, piece, _kind(call, role, piece)))
        ]
        if label(call.place.op) == "matmul" and is_used_transposed(graph, call.outputs[0]):
            ranked.reverse()  # A transposed product, such as a low-rank update, has its factors in reverse.
        if ranked:
            found[call.index] = [use for *_, use in sorted(ranked, key=lambda entry: entry[:2])]
    return found


def _kind(call: Call, role: str, piece: WeightSlice) -> str:
    for name in (role, piece.parameter.rpartition(".")[2]):
        if kind := _KIND_BY_NAME.get(name.strip("_")):
            return kind
    if label(call.place.op) == "add" and len(squeezed(piece.shape)) > 1:
        return "table"  # of positions, which the other side may look up in an embedding
    if label(call.place.op) == "linear" and role in ("input", "x"):
        return "table"  # of learned queries or positions, which the layer projects
    if kind := _KIND_BY_LABEL.get(label(call.place.op)):
        return kind
    if "norm" in label(call.place.op):
        return "scale"
    if len(piece.shape) > 1:
        return "other" if label(call.place.op) == "concat" else "matrix"
    return "scale" if role == "weight" else "shift"


def as_matrix(use: Use, other: Use) -> Use:
    """An einsum's weight with its heads on an axis of their own, arranged as the other side's plain matrix is."""
    piece, equation = use.piece, use.call.arguments.get("equation")
    if not (isinstance(equation, str) and len(piece.shape) > len(other.piece.shape) == 2 and piece.is_whole):
        return use
    operands, _, result = equation.replace(" ", "").partition("->")
    letters = dict(zip(use.call.inputs, operands.split(","), strict=False)).get(piece.parameter, "")
    if len(letters) != len(piece.shape):
        return use
    order = sorted(range(len(letters)), key=lambda axis: letters[axis] not in result)
    features = prod(size for size, letter in zip(piece.shape, letters, strict=True) if letter in result)
    index = np.arange(piece.size).reshape(piece.shape).transpose(order).reshape(features, -1)
    return replace(use, piece=WeightSlice.at(piece.parameter, index))


def _recurrent_rank(role: str) -> tuple[int, bool, bool]:
    layer = re.search(r"_l(\d+)", role)
    return int(layer[1]) if layer else 0, "reverse" in role, "_hh" in role


def widen_excerpts(graph: Graph, uses: dict[int, list[Use]], stacks: Container[str] = ()) -> dict[int, list[Use]]:
    """A parameter of which only a part is ever used, as the first rows of a position table are, is paired whole."""
    parts: dict[str, dict[int, int]] = defaultdict(dict)
    for use in (use for listed in uses.values() for use in listed):
        index = use.piece.index
        parts[use.piece.parameter][-1 if index is None else int(index.min())] = use.piece.size
    excerpts = {name for name, sizes in parts.items() if sum(sizes.values()) < graph.size(name) and name not in stacks}

    def widened(use: Use) -> Use:
        name = use.piece.parameter
        return replace(use, piece=WeightSlice(name, graph.shape(name))) if name in excerpts else use

    return {index: [widened(use) for use in listed] for index, listed in uses.items()}
