"""ONNX Runtime: fragments with the arithmetic as written, and whole models as their users run them."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.core.protos import tensor_type, to_tensor
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.reference.capped import CapExceeded, call_capped

IR_VERSION = 10
_FATAL_ONLY = 4
_SMALL_MODEL = 4096  # bytes
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# TF32 is on by default. A session is run once or twice, so it should neither search for kernels nor hoard memory.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
_endless: dict[int, str] = {}
"""The models that have passed the cap, by their hash. A run would otherwise wait for one again and again."""


@dataclass(frozen=True)
class Settings:
    """Of a session. The defaults are ONNX Runtime's own."""

    level: str = "ORT_ENABLE_ALL"
    disabled: tuple[str, ...] = ()
    """The names of optimiser passes."""
    entries: tuple[tuple[str, str], ...] = ()


AS_WRITTEN = Settings("ORT_DISABLE_ALL")


class Session:
    """A whole model, from its bytes or its path. Every failure is `NotEvaluable`."""

    def __init__(self, model: bytes | str, device: str = "cpu", settings: Settings = AS_WRITTEN) -> None:
        with _failing():
            self._session = _opened(model, device, settings, threads=0)

    def run(self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        return dict(zip(outputs, run_session(self._session, feed, list(outputs)), strict=True))


def run_fragment(
    fragment: Fragment, inputs: Sequence[np.ndarray], device: str = "cpu", *, capped: bool = True
) -> tuple[np.ndarray, ...]:
    """The fragment's outputs, or `NotEvaluable`. It runs on the CPU where ONNX Runtime cannot use the device.

    A loop runs under a cap of its own, unless the caller's whole process has one and says so with `capped=False`.
    """
    fragment.check_shapes([np.shape(array) for array in inputs])
    feed = dict(zip((value.name for value in fragment.model.graph.input), inputs, strict=True))
    return (_run_capped if capped else run_model)(fragment.data, feed, usable(device))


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
    return _run_capped(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString(), fed)


def has_loop(serialised: bytes) -> bool:
    """At any depth of a model or a node. These bytes are the field `op_type` with that value."""
    return b"\x22\x04Loop" in serialised


def _run_capped(model: bytes, inputs: Mapping[str, np.ndarray], device: str = "cpu") -> tuple[np.ndarray, ...]:
    if not has_loop(model):
        return run_model(model, inputs, device)
    if hash(model) not in _endless:
        try:
            return call_capped(run_model, model, {name: np.asarray(array) for name, array in inputs.items()})
        except CapExceeded as error:
            _endless[hash(model)] = f"its Loop was stopped, since {error}"
    raise NotEvaluable(_endless[hash(model)])


def run_model(model: bytes, inputs: Mapping[str, np.ndarray], device: str = "cpu") -> tuple[np.ndarray, ...]:
    with _failing():
        session = _small_session(model) if device == "cpu" and len(model) <= _SMALL_MODEL else _session(model, device)
    return run_session(session, inputs)


def run_session(
    session: Any, inputs: Mapping[str, np.ndarray], outputs: list[str] | None = None
) -> tuple[np.ndarray, ...]:
    """The results of an `onnxruntime.InferenceSession`, or `NotEvaluable`."""
    with _failing():
        results = session.run(outputs, {name: np.asarray(array, order="C") for name, array in inputs.items()})
    if not all(isinstance(result, np.ndarray) for result in results):
        raise NotEvaluable("a result is not a tensor")
    return tuple(results)


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except OnnxdiffError:
        raise
    except Exception as error:  # Its exception classes share no narrower base.
        raise NotEvaluable(f"ONNX Runtime cannot run it: {error}") from error


def provider(device: str = "cpu") -> str:
    """The provider that really runs what is asked of this device."""
    return _CPU if usable(device) == "cpu" else _CUDA


def placement(device: str) -> dict[str, str]:
    """The entries of a capture's environment that say where it and its audit ran."""
    return {"reference": provider(device), "device": device}


@cache
def usable(device: str) -> str:
    """This device, or the CPU where ONNX Runtime has no CUDA provider, or finds no driver, GPU or cuDNN."""
    onnxruntime = _onnxruntime()
    if not device.startswith("cuda") or _CUDA not in onnxruntime.get_available_providers():
        return "cpu"
    # cuDNN is loaded only when a kernel needs it, so the probe is a convolution that is really run.
    x, y = (helper.make_value_info(name, tensor_type((1, 1, 2, 2), "float32")) for name in "xy")
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "x"], ["y"], strides=[2, 2], pads=[1] * 4)], "g", [x], [y]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    # Its exception classes share no narrower base. The report names the provider, so its complaints are not needed.
    with suppress(Exception), redirect_stdout(io.StringIO()):
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        onnxruntime.preload_dlls()  # pip puts CUDA's libraries where the loader does not look.
        session = _session(model.SerializeToString(), device)
        session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
        if session.get_providers()[0] == _CUDA:
            return device
    return "cpu"


@lru_cache(maxsize=64)
def _session(model: bytes, device: str) -> Any:
    # Each cached session would otherwise keep a thread pool.
    return _opened(model, device, AS_WRITTEN, threads=1)


@lru_cache(maxsize=512)
def _small_session(model: bytes) -> Any:
    """More are kept of these, so that those of one step of a decoder last until the next."""
    return _opened(model, "cpu", AS_WRITTEN, threads=1)


def _opened(model: bytes | str, device: str, settings: Settings, threads: int) -> Any:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, settings.level)
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # It would stay the size of the largest run.
    for entry in (("session.intra_op.allow_spinning", "0"), *settings.entries):
        options.add_session_config_entry(*entry)
    on_gpu = [] if device == "cpu" else [(_CUDA, {**_CUDA_OPTIONS, "device_id": device.partition(":")[2] or "0"})]
    return onnxruntime.InferenceSession(
        model, options, providers=[*on_gpu, _CPU], enable_fallback=False, disabled_optimizers=set(settings.disabled)
    )


@cache
def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise OnnxdiffError("ONNX Runtime is not installed. Install onnxruntime or onnxruntime-gpu.") from error
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # The variable comes too late where it was imported before onnxdiff.
    return onnxruntime
