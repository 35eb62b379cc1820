"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onnxdiff.converter import LoopListener, NotEvaluable
from onnxdiff_torch import distributed, sharded
from onnxdiff_torch.training import optimizer

Function = Callable[..., Any]
BYPASSED = ("torch.utils.checkpoint", "torch._dynamo")


def watch_gradient(tensor: torch.Tensor, tell: Callable[[torch.Tensor], None]) -> Callable[[], object]:
    placements = getattr(tensor, "placements", ())  # Holding the tensor in its own hook would keep it alive.
    return tensor.register_hook(lambda x: None if x is None else tell(distributed.cut_like(x, placements))).remove


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    if any(each.is_partial() for each in getattr(tensor.grad, "placements", ())):
        raise NotEvaluable("the optimizer itself reduces this gradient")
    return None if tensor.grad is None else distributed.cut_like(tensor.grad, getattr(tensor, "placements", ()))


def rank() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def is_fully_sharded(layer: torch.nn.Module) -> bool:
    return any(kind.__name__ == "FullyShardedDataParallel" for kind in type(layer).__mro__)


def optimized() -> list[torch.Tensor]:
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    return [x for each in optimizers for group in vars(each).get("param_groups", ()) for x in group["params"]]


@contextmanager
def watching_loop(listener: LoopListener) -> Iterator[None]:
    def before(native: torch.optim.Optimizer, *_: Any) -> None:
        described = optimizer(native, None)
        assert described is not None
        # A GradScaler leaves the unscaling to a fused optimizer.
        scale = getattr(native, "grad_scale", None)
        parameters = [each for group in native.param_groups for each in group["params"]]
        listener.before_step(described, parameters, 1.0 if scale is None else float(scale))

    def all_reduce(own: Function, *args: Any, **kwargs: Any) -> Any:
        listener.reducing("torch.distributed.all_reduce", args[0] if args else kwargs["tensor"])
        return own(*args, **kwargs)

    def clip(name: str, by: Any, key: str, own: Function, *args: Any, **kwargs: Any) -> Any:
        given = signature(own).bind(*args, **kwargs).arguments
        parameters = [given["parameters"]] if torch.is_tensor(given["parameters"]) else list(given["parameters"])
        listener.clipping(f"torch.nn.utils.{name}", by, float(given[key]))
        result = own(**{**given, "parameters": parameters})
        listener.clipped({id(x): x.grad for x in parameters if x.grad is not None})
        return result

    def update(own: Function, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        states = scaler._per_optimizer_states.values() if scaler.is_enabled() else ()
        if any(found.item() for state in states for found in state["found_inf_per_device"].values()):
            listener.skipped_step()
        own(scaler, *args, **kwargs)

    by_norm = partial(clip, "clip_grad_norm_", "global norm", "max_norm")
    hooks: list[tuple[Any, str, Function]] = [
        (dist, "all_reduce", all_reduce),
        # clip_grad_norm_ looks this up when it runs, so it is seen under any name that it was imported by.
        (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", by_norm),
        (torch.nn.utils, "clip_grads_with_norm_", by_norm),
        (torch.nn.utils, "clip_grad_value_", partial(clip, "clip_grad_value_", "value", "clip_value")),
        (torch.amp.GradScaler, "update", update),
        *sharded.hooks(),
    ]
    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(before))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: listener.after_step()))
        for owner, name, hook in hooks:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), hook)))
        yield


def _around(own: Function, hook: Function) -> Function:
    return wraps(own)(lambda *args, **kwargs: hook(own, *args, **kwargs))
