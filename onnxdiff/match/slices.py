"""The part of a parameter that a call uses, arranged so that both frameworks' versions look the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.views import View, view_of
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.evaluate import move


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """A matrix has its output features on the first axis, whatever way round the parameter is stored."""

    parameter: str
    shape: tuple[int, ...]
    transposed: bool = False
    index: np.ndarray | None = None
    """Flat positions in the parameter. None for the whole of it, which spares an array as large as the weight."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        array = tensors[self.parameter]
        if self.index is not None:
            return array.reshape(-1)[self.index]
        return array.T if self.transposed else array

    def view(self, tensors: Mapping[str, np.ndarray]) -> View:
        """`read`, put off until the values are needed."""
        if self.index is not None:
            return View(self.read(tensors))
        whole = view_of(tensors, self.parameter)
        return whole.T if self.transposed else whole

    def write(self, parameter: np.ndarray, values: np.ndarray) -> None:
        if self.index is not None:
            parameter.reshape(-1)[self.index] = values
        else:
            parameter[...] = values.T if self.transposed else values

    def rows(self, rows: np.ndarray) -> "WeightSlice":
        index = self.index
        if index is None:
            stored = _numbered(self.shape[::-1] if self.transposed else self.shape)
            index = stored.T if self.transposed else stored
        return WeightSlice(self.parameter, (len(rows), *self.shape[1:]), index=index[rows])


def pieces_of(graph: Graph, call: Call, position: int) -> list[WeightSlice]:
    """What this operand, a parameter or a view of some, takes from each parameter."""
    operand = call.inputs[position]
    transposed = len(graph.shape(operand)) == 2 and _has_features_last(call, position)
    if operand not in graph.producer:
        return [WeightSlice(operand, graph.shape(operand)[:: -1 if transposed else 1], transposed)]
    starts: dict[str, int] = {}
    try:
        index = _trace(graph, operand, starts)
    except NotEvaluable:
        return [WeightSlice(name, graph.shape(name)) for name in starts]
    index = index.T if transposed else index
    return [_share(graph, name, index - start, transposed) for name, start in starts.items()]


def _share(graph: Graph, parameter: str, index: np.ndarray, transposed: bool) -> WeightSlice:
    """One parameter's rows of an operand. An operand that repeats or interleaves elements stands for all of it."""
    inside = (index >= 0) & (index < graph.size(parameter))
    if index.ndim and not inside.all():
        index = index[inside.reshape(len(index), -1).all(axis=1)]
    seen = np.zeros(graph.size(parameter), bool)
    seen[index] = True
    if index.size and seen.sum() == index.size:
        return WeightSlice(parameter, index.shape, index=index)
    shape = graph.shape(parameter)
    transposed = transposed and len(shape) == 2
    return WeightSlice(parameter, shape[:: -1 if transposed else 1], transposed)


def _trace(graph: Graph, value: str, starts: dict[str, int]) -> np.ndarray:
    """Number the parameters' elements, and see where the numbers end up in this view."""
    call = graph.producer.get(value)
    if call is None:
        start = starts.setdefault(value, sum(map(graph.size, starts)))
        return _numbered(graph.shape(value)) + start
    inputs = [_trace(graph, operand, starts) for operand in call.inputs]
    if call.fragment is None or not moves(call):
        return inputs[0]
    return move(call.fragment, inputs)[call.outputs.index(value)]


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(prod(shape)).reshape(shape)


def _has_features_last(call: Call, position: int) -> bool:
    """Whether a 2-d operand is stored as [in, out]. Its shape cannot tell when it is square; the ONNX nodes can."""
    if call.fragment is None:
        return False
    nodes = call.fragment.model.graph
    flipped = {nodes.input[position].name: False}
    for node in nodes.node:
        for port, name in enumerate(node.input):
            if name not in flipped:
                continue
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            if node.op_type in ("MatMul", "Gemm") and port < 2:
                return flipped[name] ^ (port == 1) ^ bool(attributes.get("transB" if port else "transA"))
            if node.op_type == "Einsum":
                operands, _, result = attributes["equation"].decode().replace(" ", "").partition("->")
                first, last = operands.split(",")[port][0], operands.split(",")[port][-1]
                return flipped[name] ^ (last in result and first not in result)
            if node.op_type == "Transpose":
                flipped[node.output[0]] = flipped[name] ^ (attributes.get("perm") != [0, 1])
            elif node.op_type in ("Cast", "Identity", "Mul"):
                flipped[node.output[0]] = flipped[name]
    return False
