"""Which way round a matrix is stored. Its shape cannot tell when it is square; the product that it goes into can."""

from collections.abc import Iterator

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.protos import attributes


def is_transposed(graph: Graph, call: Call, position: int) -> bool:
    """Whether an operand is a matrix that is stored as [in, out]."""
    operand = call.inputs[position]
    found = len(graph.shape(operand)) == 2 and _has_features_last(call, position)
    if found is None and graph.fixed.issuperset(call.inputs):
        found = is_used_transposed(graph, operand)
    return bool(found)


def is_used_transposed(graph: Graph, value: str) -> bool | None:
    """The same for a square weight that is scaled, masked or normalised before its product. None for anything else."""
    shape = graph.shape(value)
    if value in graph.fixed and len(shape) == 2 and shape[0] == shape[1]:
        return next(_later_products(graph, value, set()), None)
    return None


def _later_products(graph: Graph, value: str, seen: set[str]) -> Iterator[bool]:
    seen.add(value)
    for call in graph.consumers[value]:
        if (found := _has_features_last(call, call.inputs.index(value))) is not None:
            if not graph.fixed.issuperset(call.inputs):
                yield found
        elif graph.fixed.issuperset(call.inputs):
            for result in (x for x in call.outputs if x not in seen and graph.shape(x) == graph.shape(value)):
                yield from (each != transposes(call) for each in _later_products(graph, result, seen))


def transposes(call: Call) -> bool:
    if call.fragment is None or call.fragment.op_types != ("Transpose",):
        return False
    return attributes(call.fragment.model.graph.node[0]).get("perm") != [0, 1]


def _has_features_last(call: Call, position: int) -> bool | None:
    """None if the call makes no product of this operand."""
    if call.fragment is None:
        return None
    nodes = call.fragment.model.graph
    flipped = {nodes.input[position].name: False}
    for node in nodes.node:
        for port, name in enumerate(node.input):
            if name not in flipped:
                continue
            stated = attributes(node)
            if node.op_type in ("MatMul", "Gemm") and port < 2:
                return flipped[name] ^ (port == 1) ^ bool(stated.get("transB" if port else "transA"))
            if node.op_type == "Einsum":
                operands, _, result = stated["equation"].replace(" ", "").partition("->")
                first, last = operands.split(",")[port][0], operands.split(",")[port][-1]
                return flipped[name] ^ (last in result and first not in result)
            if node.op_type == "Transpose":
                flipped[node.output[0]] = flipped[name] ^ (stated.get("perm") != [0, 1])
            elif node.op_type in ("Cast", "Identity", "Mul") or (node.op_type == "Gather" and not port):
                flipped[node.output[0]] = flipped[name]
    return None
