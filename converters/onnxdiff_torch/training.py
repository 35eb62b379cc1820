"""Gradients, batch statistics and optimizers in torch."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onnxdiff.converter import Operation, Setting, Statistics
from onnxdiff_torch.tensors import to_array

_MEANINGS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "alpha": "decay",
    "rho": "decay",
    **{name: name for name in ("weight_decay", "momentum", "dampening", "nesterov", "centered", "amsgrad", "maximize")},
    "initial_accumulator_value": "initial_accumulator",
}
_BETAS = ("beta1", "beta2")
_USES_ITS_INPUT = {"batch_norm": "training", "instance_norm": "use_input_stats"}


def statistics(function: str, operation: Operation) -> Statistics | None:
    arguments, roles = operation.arguments, operation.roles
    if function not in _USES_ITS_INPUT or arguments.get(_USES_ITS_INPUT[function]) is not True:
        return None
    scale, shift, mean, variance = (
        roles.index(role) if role in roles else None for role in ("weight", "bias", "running_mean", "running_var")
    )
    per_instance = function == "instance_norm"
    if per_instance and mean is None:
        return None
    kept = 1 - arguments["momentum"]
    return Statistics(scale, shift, mean, variance, arguments["eps"], kept, unbiased=True, per_instance=per_instance)


@contextmanager
def with_backward(model: torch.nn.Module) -> Iterator[None]:
    """cuDNN refuses a recurrent layer's backward pass in eval mode."""
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, torch.nn.RNNBase) and not layer.training:
                undo.callback(vars(layer).update, training=False, dropout=layer.dropout)
                vars(layer).update(training=True, dropout=0.0)
        yield


def pick(tensors: Sequence[torch.Tensor], positions: np.ndarray) -> torch.Tensor:
    joined = torch.cat([each.reshape(-1) for each in tensors])
    return joined[torch.as_tensor(positions, device=joined.device)]


def backward(outputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor]) -> None:
    torch.autograd.backward(list(outputs), list(upstream))


def take_gradient(tensor: torch.Tensor) -> np.ndarray | None:
    gradient, tensor.grad = tensor.grad, None
    return None if gradient is None else to_array(gradient)


def set_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    tensor.grad = None if gradient is None else torch.empty_like(tensor).copy_(gradient)


def optimizer(made: Any, scheduler: Any) -> "_Optimizer | None":
    return _Optimizer(made, scheduler) if isinstance(made, torch.optim.Optimizer) else None


@dataclass(frozen=True)
class _Optimizer:
    native: torch.optim.Optimizer
    scheduler: Any

    @property
    def name(self) -> str:
        return f"torch.optim.{type(self._inner).__name__}"

    @property
    def _inner(self) -> torch.optim.Optimizer:
        """ZeRO's optimizer only deals the parameters out to one of this kind on each rank."""
        return self.native.optim if type(self.native).__name__ == "ZeroRedundancyOptimizer" else self.native  # type: ignore[attr-defined]

    def settings(self) -> Mapping[str, Setting]:
        groups = self.native.param_groups
        found, others = _settings(groups[0]), [(_settings(group), group["params"]) for group in groups[1:]]
        for meaning, first in found.items():
            own = {id(x): each[meaning].value for each, tensors in others if meaning in each for x in tensors}
            found[meaning] = replace(first, by_parameter={key: x for key, x in own.items() if x != first.value})
        if groups[0].get("decoupled_weight_decay") and not isinstance(self._inner, torch.optim.AdamW):
            found["decoupled"] = Setting("decoupled_weight_decay", True)
        if self.native._optimizer_step_pre_hooks:
            found["clipping"] = Setting("a step pre-hook", None)
        return found

    def change(self, meaning: str, value: Any) -> None:
        for group in self.native.param_groups:
            own = value
            if isinstance(value, Mapping) and (own := value.get(id(next(iter(group["params"]), None)))) is None:
                continue
            if meaning in _BETAS:
                group["betas"] = tuple(own if b == meaning else group["betas"][i] for i, b in enumerate(_BETAS))
            group.update({name: own for name in group if _MEANINGS.get(name) == meaning})

    def look_ahead(self, steps: int) -> Mapping[str, Setting]:
        if self.scheduler is None:
            return {}
        groups, rows = self.native.param_groups, []
        second = "beta1" if "betas" in groups[0] else "momentum"
        # A schedule warns that the optimizer has not stepped, and may raise past its end.
        with warnings.catch_warnings(), suppress(ValueError, ZeroDivisionError, IndexError):
            warnings.simplefilter("ignore")
            for _ in range(min(steps, _length(self.scheduler) or steps)):
                rows.append([(float(x["lr"]), float(x.get("betas", [x.get("momentum", 0)])[0])) for x in groups])
                self._advance(1.0)
        found, stated = {}, _settings(groups[0])
        for meaning, by_group in zip(("learning_rate", second), np.array(rows).T.tolist(), strict=True):
            if meaning in stated:
                own = {id(x): values for group, values in zip(groups, by_group, strict=True) for x in group["params"]}
                found[meaning] = Setting(stated[meaning].name, by_group[0], own)
        return found

    def clipped(self) -> Mapping[int, torch.Tensor]:
        for hook in self.native._optimizer_step_pre_hooks.values():
            hook(self.native, (self.native,), {})
        return {id(x): x.grad for group in self.native.param_groups for x in group["params"] if x.grad is not None}

    def step(self, loss: float) -> None:
        self.native.step()
        self._advance(loss)

    def _advance(self, loss: float) -> None:
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None:
            self.scheduler.step()


def _length(scheduler: Any) -> int | None:
    """The steps that a schedule is made for. A cosine rises again after them."""
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR):
        last = _length(scheduler._schedulers[-1])
        return last and last + max(scheduler._milestones, default=0)
    # The step at `T_max` counts, since there a restart parts from a plain cosine.
    return scheduler.T_max + 1 if hasattr(scheduler, "T_max") else getattr(scheduler, "total_steps", None)


def _settings(group: Mapping[str, Any]) -> dict[str, Setting]:
    found = {meaning: Setting(name, _plain(group[name])) for name, meaning in _MEANINGS.items() if name in group}
    for index, value in enumerate(group.get("betas", ())[: len(_BETAS)]):
        found[_BETAS[index]] = Setting(f"betas[{index}]", _plain(value))
    return found


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
