"""Conversions between ONNX protos and NumPy, with bfloat16 as ml_dtypes spells it."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdiff.errors import NotEvaluable

Signature = tuple[tuple[int, ...], str]
"""A tensor's shape and the name of its dtype."""

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FOUR_BITS: dict[int, tuple[int, int]] = {onnx.TensorProto.INT4: (-8, 7), onnx.TensorProto.UINT4: (0, 15)}
"""With their ranges. They are read into 8 bits, since each release of onnx has another type for them."""


def element_type(dtype: str | np.dtype) -> int:
    try:
        if np.dtype(dtype) == _BFLOAT16:
            return onnx.TensorProto.BFLOAT16
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    except (KeyError, TypeError, ValueError) as error:
        raise NotEvaluable(f"ONNX has no type for {dtype}") from error


def numpy_type(element: int) -> np.dtype:
    dtype = _BFLOAT16 if element == onnx.TensorProto.BFLOAT16 else helper.tensor_dtype_to_np_dtype(element)
    if element > onnx.TensorProto.BFLOAT16 and dtype.type.__module__ == "numpy":
        # Older releases of onnx hand out float8 and 4-bit numbers under another type, which has other values.
        raise ValueError(f"onnx {onnx.__version__} cannot read {onnx.TensorProto.DataType.Name(element)} tensors")
    return dtype


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    if tensor.data_type in FOUR_BITS:
        packed = np.frombuffer(tensor.raw_data, np.uint8) if tensor.raw_data else np.array(tensor.int32_data, np.uint8)
        values = unpacked(packed, 4)[: prod(tensor.dims)].reshape(tuple(tensor.dims))
        return np.asarray((values ^ 8).astype(np.int8) - 8 if tensor.data_type == tensor.INT4 else values)
    if numpy_type(tensor.data_type) != _BFLOAT16:
        return numpy_helper.to_array(tensor)
    bits = np.frombuffer(tensor.raw_data, np.uint16) if tensor.raw_data else np.array(tensor.int32_data, np.uint16)
    return bits.view(_BFLOAT16).reshape(tuple(tensor.dims))


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned numbers that the bytes hold along the last axis, the lowest bits first."""
    numbers = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)


def to_tensor(array: np.ndarray, name: str) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype), raw_data=array.tobytes())


def tensor_type(shape: Sequence[int], dtype: str | np.dtype) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element_type(dtype), list(shape))


def static_shape(kind: onnx.TypeProto | None) -> tuple[int, ...] | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    known = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
    return tuple(dim.dim_value for dim in dims) if known else None


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values: text is `str`, a tensor is an array."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            return to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return {attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and every name that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from names_read(inner)
        yield from (output.name for output in graph.output)


def renamed(node: onnx.NodeProto, rename: Any) -> onnx.NodeProto:
    """A copy with `rename` applied to each value name, in subgraphs too, and without names, notes or metadata."""
    copy = onnx.NodeProto(op_type=node.op_type, input=[name and rename(name) for name in node.input])
    if node.domain not in ("", "ai.onnx"):
        copy.domain = node.domain
    for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
        if attribute.HasField("g"):
            copy.attribute.append(helper.make_attribute(attribute.name, _renamed_graph(attribute.g, rename)))
        else:
            copy.attribute.append(attribute)
            copy.attribute[-1].ClearField("doc_string")
    copy.output.extend(name and rename(name) for name in node.output)
    return copy


def _renamed_graph(graph: onnx.GraphProto, rename: Any) -> onnx.GraphProto:
    inputs = [onnx.ValueInfoProto(name=rename(value.name), type=value.type) for value in graph.input]
    constants = [to_tensor(to_array(tensor), rename(tensor.name)) for tensor in graph.initializer]
    nodes = [renamed(node, rename) for node in graph.node]
    outputs = [onnx.ValueInfoProto(name=rename(value.name), type=value.type) for value in graph.output]
    return helper.make_graph(nodes, "body", inputs, outputs, constants)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the bodies of its functions in place of their calls."""
    if not model.functions:
        return model
    import onnx_ir  # Few models need it, and a run with a warm cache is spared its import.
    from onnx_ir.passes.common import InlinePass

    return onnx_ir.to_proto(InlinePass()(onnx_ir.from_proto(model)).model)
