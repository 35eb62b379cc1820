"""The part of a parameter that a call uses, arranged so that both frameworks' versions look the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.layout import squeezed
from onnxdiff.core.operations import LOOKUPS, label
from onnxdiff.core.views import View, view_of
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.orientation import is_transposed, transposes
from onnxdiff.reference.evaluate import move


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """A matrix has its output features on the first axis, whatever way round the parameter is stored."""

    parameter: str
    shape: tuple[int, ...]
    transposed: bool = False
    offsets: tuple[np.ndarray, ...] = ()
    """They add up to `index`. As a rule one is a column and one a row, which spares an array as large as the weight."""
    in_parts: bool = False
    """The parameter is complex, and the positions count its real and imaginary parts in turn."""

    @staticmethod
    def at(parameter: str, index: np.ndarray) -> "WeightSlice":
        if index.ndim > 1 and index.size:
            rows, columns = index[(slice(None), *[slice(1)] * (index.ndim - 1))].copy(), index[:1] - index.flat[0]
            if np.array_equal(rows + columns, index):
                return WeightSlice(parameter, index.shape, offsets=(rows, columns))
        return WeightSlice(parameter, index.shape, offsets=(index,))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return not self.offsets

    @property
    def index(self) -> np.ndarray | None:
        """Flat positions in the parameter. None for the whole of it."""
        return None if self.is_whole else reduce(np.add, self.offsets)

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        if not self.is_whole:
            return view_of(tensors, self.parameter).applied(_taken, self.offsets, self.in_parts)
        return tensors[self.parameter].T if self.transposed else tensors[self.parameter]

    def view(self, tensors: Mapping[str, np.ndarray]) -> View:
        """`read`, put off until the values are needed."""
        if not self.is_whole:
            return View(self.read(tensors))
        whole = view_of(tensors, self.parameter)
        return whole.T if self.transposed else whole

    def write(self, parameter: np.ndarray, values: np.ndarray) -> None:
        if self.is_whole:
            parameter[...] = values.T if self.transposed else values
        else:
            _flat(parameter, self.in_parts)[self.index] = values

    def rows(self, rows: np.ndarray) -> "WeightSlice":
        index = self.index
        if index is None:
            stored = _numbered(self.shape[::-1] if self.transposed else self.shape)
            index = stored.T if self.transposed else stored
        return WeightSlice.at(self.parameter, index[rows])


def _taken(array: np.ndarray, offsets: tuple[np.ndarray, ...], in_parts: bool) -> np.ndarray:
    return _flat(array, in_parts)[reduce(np.add, offsets)]


def _flat(array: np.ndarray, in_parts: bool) -> np.ndarray:
    return np.ravel(array).view(array.real.dtype) if in_parts and array.dtype.kind == "c" else array.reshape(-1)


def picked_member(graph: Graph, call: Call) -> int | None:
    """The member that this call takes from a stack of weights, if a tensor of one number says which."""
    if len(call.inputs) != 2 or label(call.place.op) not in LOOKUPS:
        return None
    stack, index = (graph.capture.values[name] for name in call.inputs)
    is_stack = len(stack.shape) == 3 or (len(stack.shape) == 2 and "bias" in stack.name.rpartition(".")[2])
    if not (stack.kind == "parameter" and is_stack and index.size == 1 and index.dtype.startswith("int")):
        return None
    if squeezed(graph.shape(call.outputs[0])) != squeezed(stack.shape[1:]):
        return None
    return int(graph.capture.tensors[index.name].item()) % stack.shape[0]


def pieces_of(graph: Graph, call: Call, position: int) -> list[WeightSlice]:
    """What this operand, a parameter or a view of some, takes from each parameter."""
    operand = call.inputs[position]
    transposed = is_transposed(graph, call, position)
    if operand not in graph.producer:
        return [WeightSlice(operand, graph.shape(operand)[:: -1 if transposed else 1], transposed)]
    if whole := _whole_matrix(graph, operand):
        return [WeightSlice(whole[0], graph.shape(operand)[:: -1 if transposed else 1], transposed != whole[1])]
    starts: dict[str, int] = {}
    try:
        index = _trace(graph, operand, starts)
    except NotEvaluable:
        return [WeightSlice(name, graph.shape(name)) for name in starts]
    index = index.T if transposed else index
    return [_share(graph, name, index - start, transposed) for name, start in starts.items()]


def _whole_matrix(graph: Graph, value: str) -> tuple[str, bool] | None:
    """The parameter that this value is, and whether transposed. A tied head is too large to be numbered."""
    if (call := graph.producer.get(value)) is None:
        return (value, False) if len(graph.shape(value)) == 2 else None
    if len(call.inputs) != 1 or call.fragment is None or not (whole := _whole_matrix(graph, call.inputs[0])):
        return None
    is_whole = call.fragment.op_types in (("Transpose",), ("Identity",), ("Cast",))
    return (whole[0], whole[1] != transposes(call)) if is_whole else None


def _share(graph: Graph, parameter: str, index: np.ndarray, transposed: bool) -> WeightSlice:
    """One parameter's rows of an operand. An operand that repeats or interleaves elements stands for all of it."""
    inside = (index >= 0) & (index < graph.size(parameter))
    if index.ndim and not inside.all():
        index = index[inside.reshape(len(index), -1).all(axis=1)]
    seen = np.zeros(graph.size(parameter), bool)
    seen[index] = True
    if index.size and seen.sum() == index.size:
        return WeightSlice.at(parameter, index)
    shape = graph.shape(parameter)
    transposed = transposed and len(shape) == 2
    return WeightSlice(parameter, shape[:: -1 if transposed else 1], transposed)


def _trace(graph: Graph, value: str, starts: dict[str, int]) -> np.ndarray:
    """Number the parameters' elements, and see where the numbers end up in this view."""
    call = graph.producer.get(value)
    if call is None:
        start = starts.setdefault(value, sum(map(graph.size, starts)))
        return _numbered(graph.shape(value), start)
    if (member := picked_member(graph, call)) is not None:
        return _trace(graph, call.inputs[0], starts)[member].reshape(graph.shape(value))
    inputs = [_trace(graph, operand, starts) for operand in call.inputs]
    if call.fragment is None or not moves(call):
        return inputs[0]
    return move(call.fragment, inputs)[call.outputs.index(value)]


def _numbered(shape: tuple[int, ...], start: int = 0) -> np.ndarray:
    end = start + prod(shape)
    return np.arange(start, end, dtype=np.int32 if end < 2**31 else np.int64).reshape(shape)
