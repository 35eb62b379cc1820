"""Run a large linear layer in ONNX Runtime some output features at a time, so that its matrix is never copied whole."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.core.linear import linear_of
from onnxdiff.core.protos import element_type
from onnxdiff.reference.runtime import IR_VERSION, run_fragment, run_model, usable

_SMALLEST = 1 << 18
_BLOCK = 1 << 20


def run_in_blocks(
    fragment: Fragment,
    inputs: Sequence[np.ndarray],
    device: str = "cpu",
    change: Callable[[int, np.ndarray], np.ndarray] = lambda position, array: array,
) -> tuple[np.ndarray, ...]:
    """`run_fragment`. `change` is applied to each operand first, given its position, and must go element by element."""
    linear = linear_of(fragment)
    if linear is None or inputs[linear.matrix].size < _SMALLEST or not inputs[linear.data].size:
        return run_fragment(fragment, [change(*each) for each in enumerate(inputs)], device)
    fragment.check_shapes([array.shape for array in inputs])
    data, matrix = change(linear.data, inputs[linear.data]), inputs[linear.matrix]
    rows, model = data.reshape(-1, data.shape[-1]), _product(data.dtype.name, linear.transposed)
    step = max(1, _BLOCK // rows.shape[1])
    blocks = (
        matrix[start : start + step] if linear.transposed else matrix[:, start : start + step]
        for start in range(0, matrix.size // rows.shape[1], step)
    )
    parts = [run_model(model, {"x": rows, "w": change(linear.matrix, block)}, usable(device))[0] for block in blocks]
    result = np.concatenate(parts, axis=1).reshape(*data.shape[:-1], -1)
    return (result if linear.bias is None else result + change(linear.bias, inputs[linear.bias]),)


@cache
def _product(dtype: str, transposed: bool) -> bytes:
    x, w = (helper.make_tensor_value_info(name, element_type(dtype), [None, None]) for name in "xw")
    node = helper.make_node("Gemm", ["x", "w"], ["y"], transB=int(transposed))
    graph = helper.make_graph([node], "product", [x, w], [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return model.SerializeToString()
