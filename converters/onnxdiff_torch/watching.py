"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onnxdiff.converter import LoopListener, NotEvaluable
from onnxdiff_torch import distributed
from onnxdiff_torch.training import optimizer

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
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(layer).__mro__)


@contextmanager
def watching_loop(listener: LoopListener) -> Iterator[None]:
    def before(native: torch.optim.Optimizer, *_: Any) -> None:
        described = optimizer(native, None)
        assert described is not None
        listener.before_step(described, [each for group in native.param_groups for each in group["params"]])

    def all_reduce(*args: Any, **kwargs: Any) -> Any:
        listener.reducing("torch.distributed.all_reduce", args[0] if args else kwargs["tensor"])
        return own(*args, **kwargs)

    own = dist.all_reduce
    with (
        register_optimizer_step_pre_hook(before),
        register_optimizer_step_post_hook(lambda *_: listener.after_step()),
        patch.object(dist, "all_reduce", all_reduce),
    ):
        yield
