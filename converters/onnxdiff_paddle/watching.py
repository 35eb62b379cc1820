"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.nn.clip import ClipGradBase

from onnxdiff.converter import LoopListener
from onnxdiff_paddle.collectives import watching_collectives
from onnxdiff_paddle.patches import diverted, replaced
from onnxdiff_paddle.training import optimizer

Function = Callable[..., Any]
BYPASSED = ("paddle.distributed.fleet.recompute", "paddle.jit")
# For each way to clip inside an optimizer: what it measures, and the attribute that holds its limit.
_CLIPS: dict[str, tuple[Any, str]] = {
    "ClipGradByGlobalNorm": ("global norm", "clip_norm"),
    "ClipGradByNorm": ("norm", "clip_norm"),
    "ClipGradByValue": ("value", "max"),
}


def watch_gradient(tensor: paddle.Tensor, tell: Callable[[paddle.Tensor], None]) -> Callable[[], object]:
    hook = tensor.register_hook(lambda found: tell(found) if found is not None and found.is_dense() else None)
    # `hook.remove` warns where the backward pass has dropped the hook already.
    return partial(tensor._remove_grad_hook, hook._hook_id)


def gradient(tensor: paddle.Tensor) -> paddle.Tensor | None:
    return tensor._grad_ivar()


def rank() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def unwrapped(model: paddle.nn.Layer) -> paddle.nn.Layer:
    return model._layers if isinstance(model, paddle.DataParallel) else model


def is_fully_sharded(layer: paddle.nn.Layer) -> bool:
    return type(layer).__name__ == "GroupShardedStage3"


def local(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor


@contextmanager
def watching_loop(listener: LoopListener) -> Iterator[None]:
    def stepping(own: Function) -> Function:
        def step(native: Any, *args: Any, **kwargs: Any) -> Any:
            described = optimizer(native, None)
            assert described is not None
            listener.before_step(described, _parameters(native))
            result = own(native, *args, **kwargs)
            listener.after_step()
            return result

        return step

    def clip_inside(clip: Any, pairs: Any) -> Any:
        by, limit = _CLIPS.get(type(clip).__name__, (None, ""))
        if by:
            listener.clipping(f"paddle.nn.{type(clip).__name__}", by, float(getattr(clip, limit)))
        result = own_clip(clip, pairs)
        listener.clipped({id(x): gradient for x, gradient in result if gradient is not None})
        return result

    def clip_in_loop(by: Any, key: str, own: Function) -> Function:
        def clip(*args: Any, **kwargs: Any) -> Any:
            listener.clipping(f"paddle.nn.utils.{own.__name__}", by, float(args[1] if args[1:] else kwargs[key]))
            return own(*args, **kwargs)

        return clip

    own_clip, utils = ClipGradBase.__call__, paddle.nn.utils
    with ExitStack() as stack:
        stack.enter_context(replaced(ClipGradBase, "__call__", clip_inside))
        stack.enter_context(diverted(utils.clip_grad_norm_, partial(clip_in_loop, "global norm", "max_norm")))
        stack.enter_context(diverted(utils.clip_grad_value_, partial(clip_in_loop, "value", "clip_value")))
        for kind in _with_subclasses(paddle.optimizer.Optimizer):
            for name in vars(kind).keys() & {"step", "minimize"}:
                stack.enter_context(replaced(kind, name, stepping(vars(kind)[name])))
        stack.enter_context(watching_collectives(listener))
        yield


def optimized() -> list[paddle.Tensor]:
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), paddle.optimizer.Optimizer))
    return [parameter for each in optimizers for parameter in _parameters(each)]


def _parameters(native: Any) -> list[paddle.Tensor]:
    groups = [x["params"] if isinstance(x, dict) else [x] for x in getattr(native, "_parameter_list", None) or ()]
    return [each for group in groups for each in group]


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
