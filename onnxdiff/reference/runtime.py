"""Fragments in ONNX Runtime, with the arithmetic as written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.core.protos import tensor_type, to_tensor
from onnxdiff.errors import NotEvaluable, OnnxdiffError

IR_VERSION = 10
_FATAL_ONLY = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# TF32 is on by default. A session is run once or twice, so it should neither search for kernels nor hoard memory.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}


def run_fragment(fragment: Fragment, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The fragment's outputs, or `NotEvaluable`."""
    fragment.check_shapes([np.shape(array) for array in inputs])
    names = [value.name for value in fragment.model.graph.input]
    return _run(fragment.data, dict(zip(names, inputs, strict=True)))


def run_node(
    node: onnx.NodeProto, opsets: Sequence[onnx.OperatorSetIdProto], inputs: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, ...]:
    """The named outputs of one node. `inputs` also holds what its subgraphs read from outside."""
    # Integers go in as initializers, since some kernels want their shapes and axes to be constant.
    fixed = {name: array for name, array in inputs.items() if array.dtype.kind == "i" and array.size <= 16}
    fed = {name: array for name, array in inputs.items() if name not in fixed}
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_value_info(name, tensor_type(array.shape, array.dtype)) for name, array in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [to_tensor(array, name) for name, array in fixed.items()],
    )
    return _run(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString(), fed)


def _run(model: bytes, inputs: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    try:
        results = _session(model).run(None, {name: np.asarray(array, order="C") for name, array in inputs.items()})
    except OnnxdiffError:
        raise
    except Exception as error:  # Its exception classes share no narrower base.
        raise NotEvaluable(f"ONNX Runtime cannot run it: {error}") from error
    if not all(isinstance(result, np.ndarray) for result in results):
        raise NotEvaluable("a result is not a tensor")
    return tuple(results)


@cache
def provider() -> str:
    """The provider that really runs. A CUDA build falls back to the CPU where it finds no driver or no GPU."""
    x, y = (helper.make_value_info(name, tensor_type((1,), "float32")) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    if _CUDA in _onnxruntime().get_available_providers():
        with suppress(Exception):  # Its exception classes share no narrower base.
            return str(_open(model.SerializeToString(), _CUDA).get_providers()[0])
    return _CPU


@lru_cache(maxsize=64)
def _session(model: bytes) -> Any:
    return _open(model, provider())


def _open(model: bytes, first: str) -> Any:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    # Each cached session would otherwise keep a thread pool, and an arena the size of its largest run.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    providers = [(_CUDA, _CUDA_OPTIONS), _CPU] if first == _CUDA else [_CPU]
    return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise OnnxdiffError("ONNX Runtime is not installed. Install onnxruntime or onnxruntime-gpu.") from error
    return onnxruntime
