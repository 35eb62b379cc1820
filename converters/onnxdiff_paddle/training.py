"""Gradients, batch statistics and optimizers in Paddle."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.nn.layer.rnn import RNNBase
from paddle.optimizer.lr import LinearWarmup, LRScheduler, ReduceOnPlateau
from paddle.regularizer import L2Decay

from onnxdiff.converter import Arguments, NotEvaluable, Setting, Statistics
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

    @property
    def _groups(self) -> list[dict[str, Any]]:
        groups = self.native._param_groups
        return groups if groups and isinstance(groups[0], dict) else [{"params": groups or []}]

    def settings(self) -> Mapping[str, Setting]:
        native, rate = self.native, self.native.get_lr()
        readers: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
            "learning_rate": ("learning_rate", lambda _, x: rate * self._factor(x)),
            **{
                meaning: (attribute.lstrip("_"), partial(self._attribute, attribute))
                for meaning, attribute in _ATTRIBUTES.items()
                if isinstance(getattr(native, attribute, None), int | float)
            },
            "weight_decay": ("weight_decay", self._decay),
        }
        found = {}
        for meaning, (name, read) in readers.items():
            # A step leaves the last group's values in the optimizer's attributes, so the first group's stand for all.
            usual = read(self._groups[0], None)
            own = {
                id(x): value for group in self._groups for x in group["params"] if (value := read(group, x)) != usual
            }
            found[meaning] = Setting(name, usual, own, is_factor=meaning == "learning_rate")
        if (clip := native._grad_clip) is not None:
            limit = getattr(clip, "clip_norm", getattr(clip, "max", ""))
            found["clipping"] = Setting(f"grad_clip={type(clip).__name__}({limit})", None)
        return found

    def _attribute(self, attribute: str, group: Mapping[str, Any], _: Any) -> Any:
        return group.get(attribute.lstrip("_"), getattr(self.native, attribute))

    def _decay(self, group: Mapping[str, Any], parameter: Any) -> float | str:
        native = self.native
        if isinstance(native, paddle.optimizer.AdamW):
            applies = native._apply_decay_param_fun
            skipped = parameter is not None and applies is not None and not applies(parameter.name)
            decay = 0.0 if skipped else group.get("weight_decay", native._weight_decay)
        else:
            general = native.regularization or getattr(native, "_regularization_coeff", 0.0)
            # Momentum moves a group's L2 decay to a key of its own.
            of_group = group.get("weight_decay", general) or group.get("regularization_coeff")
            decay = getattr(parameter, "regularizer", None) or of_group or 0.0
        decay = decay._coeff if isinstance(decay, L2Decay) else decay
        return decay if isinstance(decay, int | float) else str(decay)

    def _change_each(self, meaning: str, values: Mapping[int, Any]) -> None:
        for group in self._groups:
            for parameter in (each for each in group["params"] if id(each) in values):
                value = values[id(parameter)]
                if meaning == "learning_rate":
                    parameter.optimize_attr["learning_rate"] = value / (self.native.get_lr() or 1.0)
                elif meaning == "weight_decay" and not isinstance(self.native, paddle.optimizer.AdamW):
                    parameter.regularizer = L2Decay(float(value))
                else:
                    group[_ATTRIBUTES.get(meaning, meaning).lstrip("_")] = value

    def change(self, meaning: str, value: Any) -> None:
        native = self.native
        if isinstance(value, Mapping):
            self._change_each(meaning, value)
            return
        if meaning != "learning_rate" and self._groups is native._param_groups:
            self._change_each(meaning, {id(x): value for group in self._groups for x in group["params"]})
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

    def look_ahead(self, steps: int) -> Mapping[str, Setting]:
        if self.scheduler is None:
            return {}
        rates = []
        with suppress(ValueError, ZeroDivisionError, IndexError):  # A schedule may raise past its end.
            for _ in range(min(steps, _length(self.scheduler) or steps)):
                rates.append(self.native.get_lr())
                self._advance(1.0)
        factors = {id(x): self._factor(x) for group in self._groups for x in group["params"]}
        scaled = {factor: [rate * factor for rate in rates] for factor in set(factors.values())}
        return {"learning_rate": Setting("learning_rate", rates, {key: scaled[x] for key, x in factors.items()})}

    def clipped(self) -> Mapping[int, paddle.Tensor]:
        found: dict[int, paddle.Tensor] = {}
        for group in self._groups:
            pairs = [(x, x._grad_ivar()) for x in group["params"] if x._grad_ivar() is not None]
            clip = group.get("grad_clip", self.native._grad_clip)
            found |= {id(x): gradient for x, gradient in (clip(pairs) if clip else pairs)}
        return found

    def step(self, loss: float) -> None:
        self.native.step()
        self._advance(loss)

    def _advance(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceOnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None:
            self.scheduler.step()

    def _factor(self, parameter: Any) -> float:
        """A group's learning_rate or that of a `ParamAttr`, and AdamW's lr_ratio."""
        factor = float((getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0))
        ratio = getattr(self.native, "_lr_ratio", None)
        return factor * ratio(parameter) if ratio and parameter is not None else factor


def _length(scheduler: Any) -> int | None:
    """The steps that a schedule is made for. A cosine rises again after them."""
    if isinstance(scheduler, LinearWarmup):
        last = _length(scheduler.learning_rate)
        return last and last + scheduler.warmup_steps
    # The step at `T_max` counts, since there a restart parts from a plain cosine.
    return scheduler.T_max + 1 if hasattr(scheduler, "T_max") else getattr(scheduler, "total_steps", None)
