"""Write the ONNX form of a plain indexing call without the exporter, for loops that make hundreds of them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdiff.core.arrays import is_float
from onnxdiff.core.fragment import OPSET
from onnxdiff.core.operations import label
from onnxdiff.core.protos import tensor_type
from onnxdiff.recording.replay import NativeStep

_IR_VERSION = 10
_LARGEST = 1 << 16  # elements: the model lists a position for each


def indexing_model(step: NativeStep) -> onnx.ModelProto | None:
    """For `x[i, j]` and `x[i, j] = y`. None for any other call, and where the index is a tensor.

    The call runs twice on numbered elements. What follows the numbering was moved, and what stays is a constant.
    """
    dtypes = {each.dtype for each in (*step.traits, *step.results)}
    if label(step.operation.name) not in ("getitem", "setitem") or len(dtypes) != 1 or len(step.results) != 1:
        return None
    (dtype,), sizes = dtypes, [int(np.prod(each.shape)) for each in step.traits]
    total = sum(sizes)
    if not (is_float(dtype) or len(sizes) == 1) or not 0 < total <= _LARGEST:
        return None

    def on_numbers(start: int) -> np.ndarray:
        parts = np.split(np.arange(start, start + total, dtype=np.float64), np.cumsum(sizes)[:-1])
        return step([x.reshape(each.shape) for x, each in zip(parts, step.traits, strict=True)], None, True)[0]

    try:
        first, second = on_numbers(0), on_numbers(total)
    except Exception:  # The exporter then has its turn.
        return None
    moved = second == first + total
    written, which = np.unique(first[~moved], return_inverse=True)
    sources = np.zeros(first.shape, np.int64)
    sources[moved], sources[~moved] = first[moved], total + which
    constants = {"flat": np.array([-1]), "sources": sources} | (
        {"written": written.astype(dtype)} if len(written) else {}
    )
    inputs = [helper.make_value_info(f"x{n}", tensor_type(each.shape, dtype)) for n, each in enumerate(step.traits)]
    nodes = [helper.make_node("Reshape", [each.name, "flat"], [f"flat_{each.name}"]) for each in inputs]
    parts = [*(node.output[0] for node in nodes), *constants.keys() & {"written"}]
    nodes += [
        helper.make_node("Concat", parts, ["joined"], axis=0),
        helper.make_node("Gather", ["joined", "sources"], ["y"], axis=0),
    ]
    result = helper.make_value_info("y", tensor_type(sources.shape, dtype))
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "indexing", inputs, [result], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION)
