"""Checks on ONNX models from elsewhere, made before ONNX Runtime or the reference sees them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxdiff.core import protos
from onnxdiff.storage import limits
from onnxdiff.storage.limits import Refused

ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError)


def parsed(data: bytes) -> onnx.ModelProto:
    """The model, if it is within the limits. Nothing outside `data` is read."""
    try:
        model = onnx.load_from_string(data)
    except DecodeError:
        raise Refused("it is not an ONNX model, or is cut short or nested too deeply") from None
    if not model.graph.output:
        raise Refused("it is not an ONNX model with outputs")
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    limits.within(_count(model.graph.node, functions, {}, 0), limits.NODES, "nodes")
    for message in messages(model):
        if isinstance(message, onnx.NodeProto) and message.op_type == "EPContext":
            raise Refused("it has an EPContext node, which holds compiled code")
        if isinstance(message, onnx.TensorProto | onnx.SparseTensorProto):
            _check_shape(message.dims)
    return model


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Every tensor that names another file, wherever it stands."""
    tensors = (message for message in messages(model) if isinstance(message, onnx.TensorProto))
    return [tensor for tensor in tensors if tensor.external_data or tensor.data_location != tensor.DEFAULT]


def check_result_sizes(model: onnx.ModelProto) -> None:
    """Refuse a few bytes that ask for an enormous tensor, as far as shape inference can tell."""
    with suppress(*ONNX_ERRORS):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        for value in (*graph.value_info, *graph.output):
            _check_shape(protos.static_shape(value.type) or ())


def _check_shape(shape: Sequence[int]) -> None:
    limits.within(len(shape), limits.AXES, "axes in one tensor")
    if any(axis < 0 for axis in shape):
        raise Refused("a tensor in it has a negative size")
    limits.within(prod(max(axis, 1) for axis in shape), limits.ELEMENTS, "elements in one tensor")


def _count(nodes: Sequence[onnx.NodeProto], functions: dict[Any, Any], counted: dict[Any, int], depth: int) -> int:
    """The number of nodes once functions are inlined, without inlining them."""
    limits.within(depth, limits.NESTING, "levels of subgraphs and functions")
    limits.within(len(nodes), limits.NODES, "nodes")
    total = len(nodes)
    for node in nodes:
        if (key := (node.domain, node.op_type, node.overload)) in functions:
            if key not in counted:
                counted[key] = _count(functions[key].node, functions, counted, depth + 1)
            total += counted[key]
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                total += _count(graph.node, functions, counted, depth + 1)
    return total


def messages(message: Any) -> Iterator[Any]:
    """This message and all that it holds, down to the tensors and the declared values."""
    yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        return
    for field, content in message.ListFields():
        if field.message_type is not None:
            for child in [content] if hasattr(content, "ListFields") else content:
                yield from messages(child)
