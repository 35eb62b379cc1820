"""Recognise a linear layer's fragment, however its exporter spells it and its framework stores the matrix."""

from dataclasses import dataclass
from functools import lru_cache

from onnxdiff.core.fragment import Fragment
from onnxdiff.core.protos import attributes

_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}


@dataclass(frozen=True)
class Linear:
    """`data @ matrix + bias`, by the operands' positions."""

    data: int
    matrix: int
    bias: int | None
    transposed: bool
    """The matrix is stored as [out, in]."""


@lru_cache(maxsize=1024)
def linear_of(fragment: Fragment) -> Linear | None:
    graph = fragment.model.graph
    nodes, transposed = list(graph.node), False
    positions = {value.name: position for position, value in enumerate(graph.input)}
    flipped = {}
    if nodes and nodes[0].op_type == "Transpose" and attributes(nodes[0]).get("perm", [1, 0]) == [1, 0]:
        flipped, nodes = {nodes[0].output[0]: nodes[0].input[0]}, nodes[1:]
    operators = [node.op_type for node in nodes]
    if operators == ["Gemm"] and (_PLAIN_GEMM | attributes(nodes[0])).items() >= _PLAIN_GEMM.items():
        names, transposed = list(nodes[0].input), bool(attributes(nodes[0]).get("transB"))
    elif operators == ["MatMul"] or (operators == ["MatMul", "Add"] and nodes[1].input[0] == nodes[0].output[0]):
        names = [*nodes[0].input, *(name for node in nodes[1:] for name in node.input[1:])]
    else:
        return None
    if names[1] in flipped:
        names[1], transposed = flipped[names[1]], not transposed
    if sorted(names) != sorted(positions) or [value.name for value in graph.output] != list(nodes[-1].output):
        return None
    data, matrix, *bias = (positions[name] for name in names)
    shape = fragment.inputs[matrix][0]
    if len(shape) != 2 or any(fragment.inputs[each][0] != (shape[0 if transposed else 1],) for each in bias):
        return None
    return Linear(data, matrix, bias[0] if bias else None, transposed)
