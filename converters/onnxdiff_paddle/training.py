"""Gradients, batch statistics and optimizers in Paddle."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.nn.layer.rnn import RNNBase
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau
from paddle.regularizer import L2Decay

from onnxdiff.capture.converter import Arguments, NotEvaluable, Setting, Statistics
from onnxdiff_paddle.tensors import to_array

_ATTRIBUTES = {
    "epsilon": "_epsilon",
    "decay": "_rho",
    "beta1": "_beta1",
    "beta2": "_beta2",
    "momentum": "_momentum",
    "nesterov": "_use_nesterov",
    "centered": "_centered",
    "amsgrad": "_amsgrad",
    "initial_accumulator": "initial_accumulator_value",
}


def statistics(name: str, roles: Sequence[str], arguments: Arguments) -> Statistics | None:
    short = name.rpartition(".")[2]
    if short not in ("batch_norm", "BatchNorm", "BatchNorm1D", "BatchNorm2D", "BatchNorm3D") or arguments.get("act"):
        return None
    frozen, training = arguments.get("use_global_stats"), arguments.get("training")
    if short == "BatchNorm":
        frozen = frozen or not (training or arguments.get("trainable_statistics"))
    # An explicit use_global_stats=False takes the batch's statistics in eval mode too.
    if not training if frozen is None else frozen:
        return None
    positions = {role.removeprefix("running").strip("_"): index for index, role in enumerate(roles)}
    layout = arguments.get("data_format") or arguments.get("data_layout") or "NCHW"
    return Statistics(
        positions.get("weight"),
        positions.get("bias"),
        positions.get("mean"),
        positions.get("variance", positions.get("var")),
        arguments["epsilon"],
        arguments["momentum"],
        unbiased=False,
        channels_last=layout[1] != "C",
    )


@contextmanager
def with_backward(model: paddle.nn.Layer) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in model.sublayers(include_self=True):
            if isinstance(layer, RNNBase) and not layer.training and layer.could_use_cudnn:
                undo.callback(vars(layer).update, training=False, dropout=layer.dropout)
                vars(layer).update(training=True, dropout=0.0)
        yield


@contextmanager
def saving_nothing() -> Iterator[None]:
    def refuse(*_: Any) -> Any:
        raise RuntimeError("this run saved nothing for a backward pass")

    with ExitStack() as undo:
        # A backward pass that fails halfway leaves state behind that makes every later one fail, so none may begin.
        for name in ("run_backward", "run_partial_grad"):
            undo.callback(setattr, core.eager, name, getattr(core.eager, name))
            setattr(core.eager, name, refuse)
        undo.enter_context(paddle.autograd.saved_tensors_hooks(lambda tensor: 0, refuse))
        yield


def copy(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.clone()


def pick(tensors: Sequence[paddle.Tensor], positions: np.ndarray) -> paddle.Tensor:
    joined = paddle.concat([each.reshape([-1]) for each in tensors])
    return paddle.gather(joined, paddle.to_tensor(positions.ravel(), place=joined.place)).reshape(positions.shape)


def backward(outputs: Sequence[paddle.Tensor], upstream: Sequence[paddle.Tensor]) -> None:
    # Paddle wants each tensor once, and none that is a leaf.
    paddle.autograd.backward([each.clone() for each in outputs], list(upstream))


def take_gradient(tensor: paddle.Tensor) -> np.ndarray | None:
    gradient = None if tensor.stop_gradient else tensor._grad_ivar()
    if gradient is None:
        return None
    if not gradient.is_dense():
        raise NotEvaluable("Paddle's sparse gradients cannot be read")
    array = to_array(gradient).reshape(tensor.shape)
    tensor.clear_gradient(False)
    return array


def set_gradient(tensor: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    if tensor._grad_ivar() is not None:
        tensor.clear_gradient(False)
    if gradient is not None:
        tensor.grad = gradient


def optimizer(made: Any, scheduler: Any) -> "_Optimizer | None":
    if not isinstance(made, paddle.optimizer.Optimizer):
        return None
    return _Optimizer(made, made._learning_rate if isinstance(made._learning_rate, LRScheduler) else scheduler)


@dataclass(frozen=True)
class _Optimizer:
    native: Any
    scheduler: Any

    @property
    def name(self) -> str:
        return f"paddle.optimizer.{type(self.native).__name__}"

    def settings(self) -> Mapping[str, Setting]:
        native = self.native
        found = {"learning_rate": Setting("learning_rate", native.get_lr())}
        for meaning, attribute in _ATTRIBUTES.items():
            if isinstance(value := getattr(native, attribute, None), int | float):
                found[meaning] = Setting(attribute.lstrip("_"), value)
        decay = native._weight_decay if isinstance(native, paddle.optimizer.AdamW) else native.regularization
        decay = decay or getattr(native, "_regularization_coeff", 0.0)
        decay = decay._coeff if isinstance(decay, L2Decay) else decay
        found["weight_decay"] = Setting("weight_decay", decay if isinstance(decay, int | float) else str(decay))
        if (clip := native._grad_clip) is not None:
            limit = getattr(clip, "clip_norm", getattr(clip, "max", ""))
            found["clipping"] = Setting(f"grad_clip={type(clip).__name__}({limit})", None)
        return found

    def change(self, meaning: str, value: Any) -> None:
        native = self.native
        if meaning in _ATTRIBUTES:
            setattr(native, _ATTRIBUTES[meaning], value)
        elif meaning == "learning_rate" and self.scheduler is None:
            native.set_lr(float(value))
        elif meaning == "weight_decay" and isinstance(native, paddle.optimizer.AdamW):
            native._weight_decay = float(value)
        elif meaning == "weight_decay" and isinstance(native, paddle.optimizer.Momentum):
            native._regularization_method, native._regularization_coeff = "l2_decay", float(value)
        elif meaning == "weight_decay":
            native.regularization = L2Decay(float(value))

    def step(self, loss: float) -> None:
        self.native.step()
        if isinstance(self.scheduler, ReduceOnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None:
            self.scheduler.step()
