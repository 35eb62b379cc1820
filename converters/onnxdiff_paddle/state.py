"""The state around a run: a model's mode, devices and gradients, the generators, and the settings."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import paddle
from paddle.base import core, framework

from onnxdiff.converter import OnnxdiffError
from onnxdiff_paddle.tensors import device_of, paddle_device

_FLAGS = (
    "FLAGS_use_accuracy_compatible_kernel",
    "FLAGS_use_stride_kernel",
    "FLAGS_use_mkldnn",
    "FLAGS_use_onednn",
    "FLAGS_cudnn_deterministic",
    "FLAGS_cudnn_exhaustive_search",
    "FLAGS_cudnn_allow_tf32",
    "FLAGS_cublas_allow_tf32",
    "FLAGS_embedding_deterministic",
)


def parameters(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """A recurrent layer's dropout state is a buffer that holds no values of the model's."""
    paths: dict[int, tuple[str, paddle.Tensor]] = {}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor._is_initialized() and not path.endswith("_dropout_state"):
            paths.setdefault(id(tensor), (path, tensor))
    return dict(paths.values())


@dataclass(frozen=True)
class GeneratorState:
    saved: core.GeneratorState = field(compare=False)
    position: tuple[Any, ...]


def random_state() -> list[GeneratorState]:
    """It is read twice for each recorded call. On the CPU, the next number tells a state, in a fourth of the time."""
    on_cpu, *on_gpus = (generator.get_state() for generator in _generators())
    copy = core.Generator()
    copy.set_state(on_cpu)
    return [GeneratorState(on_cpu, (copy.random(),)), *(GeneratorState(x, x.__getstate__()) for x in on_gpus)]


def set_random_state(state: list[GeneratorState]) -> None:
    for generator, each in zip(_generators(), state, strict=True):
        generator.set_state(each.saved)


def _generators() -> list[core.Generator]:
    return [core.default_cpu_generator(), *(core.default_cuda_generator(index) for index in range(_gpu_count()))]


@cache
def _gpu_count() -> int:
    return core.get_cuda_device_count() if paddle.is_compiled_with_cuda() else 0


@contextmanager
def running(model: paddle.nn.Layer, *, train: bool, device: str | None) -> Iterator[str]:
    tensors = list(parameters(model).values())
    with ExitStack() as undo:
        undo.callback(set_random_state, random_state())
        # `train()` and `eval()` also flip a mode of the whole tracer.
        tracer = framework._dygraph_tracer()
        undo.callback(setattr, tracer, "_train_mode", tracer._train_mode)
        for layer in model.sublayers(include_self=True):
            undo.callback(setattr, layer, "training", layer.training)
        model.train() if train else model.eval()

        for tensor in tensors:
            undo.callback(_restore_gradient, tensor, _take_gradient(tensor))

        if device is None:
            device = device_of(tensors[0]) if tensors else paddle.get_device().replace("gpu", "cuda")
        else:
            device = _available(device)
            undo.enter_context(on_device(model, device))
        # Tensors that `forward` makes land on the default device.
        undo.enter_context(default_device(device))
        undo.enter_context(paddle.set_grad_enabled(True))
        yield device


@contextmanager
def default_device(device: str) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(paddle_device(_available(device)))
    try:
        yield
    finally:
        paddle.set_device(before)


@contextmanager
def on_device(model: paddle.nn.Layer, device: str) -> Iterator[None]:
    device = _available(device)
    with ExitStack() as undo:
        for tensor in parameters(model).values():
            if device_of(tensor) != device:
                undo.callback(_restore_gradient, tensor, _take_gradient(tensor))
                undo.callback(_move, tensor, device_of(tensor))
                _move(tensor, device)
        yield


def _available(device: str) -> str:
    if device == "cpu":
        return device
    index = int(device.partition(":")[2] or 0)
    if index >= _gpu_count():
        raise OnnxdiffError(
            f"Paddle cannot run on {device}: it sees {_gpu_count()} GPUs. Choose the device cpu, or run this side "
            "with paddlepaddle-gpu: `make gpu` sets up an environment for it, to name with --python-a or --python-b."
        )
    return f"cuda:{index}"


def _move(tensor: paddle.Tensor, device: str) -> None:
    """The tensor stays the same object, since optimizers and tied layers refer to it."""
    moved = tensor._copy_to(framework._get_paddle_place(paddle_device(device)), True)
    tensor.get_tensor()._share_data_with(moved.get_tensor())


def _take_gradient(tensor: paddle.Tensor) -> paddle.Tensor | None:
    gradient = tensor._grad_ivar() if tensor.is_leaf else None
    if gradient is None:
        return None
    kept = gradient.clone()
    tensor.clear_gradient(False)
    return kept


def _restore_gradient(tensor: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    if tensor.is_leaf and tensor._grad_ivar() is not None:
        tensor.clear_gradient(False)
    if gradient is not None:
        tensor.grad = gradient


def environment() -> dict[str, str]:
    settings = {"version": paddle.__version__}
    with suppress(PackageNotFoundError):
        settings["paddle2onnx"] = version("paddle2onnx")
    kind, _, index = paddle.get_device().partition(":")
    if kind == "gpu":
        settings |= _gpu_settings(int(index))
    for flag in _FLAGS:
        # Which flags exist depends on the version and the build.
        with suppress(ValueError):
            settings[flag] = str(paddle.get_flags(flag)[flag])
    settings["NVIDIA_TF32_OVERRIDE"] = os.environ.get("NVIDIA_TF32_OVERRIDE", "unset")
    return settings


def _gpu_settings(index: int) -> dict[str, str]:
    """The two switches allow TF32 in releases that have no flags for that."""
    return {
        "gpu": paddle.device.cuda.get_device_name(index),
        "compute_capability": ".".join(map(str, paddle.device.cuda.get_device_capability(index))),
        "cuda": paddle.version.cuda(),
        "cudnn": str(paddle.device.get_cudnn_version()),
        "cudnn_switch": str(core.get_cudnn_switch()),
        "cublas_switch": str(core.get_cublas_switch()),
    }
