"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

from onnxdiff.converter import LoopListener
from onnxdiff_paddle.collectives import watching_collectives
from onnxdiff_paddle.patches import replaced
from onnxdiff_paddle.training import optimizer

Function = Callable[..., Any]
BYPASSED = ("paddle.distributed.fleet.recompute", "paddle.jit")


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
            groups = [x["params"] if isinstance(x, dict) else [x] for x in native._parameter_list or ()]
            described = optimizer(native, None)
            assert described is not None
            listener.before_step(described, [each for group in groups for each in group])
            result = own(native, *args, **kwargs)
            listener.after_step()
            return result

        return step

    with ExitStack() as stack:
        for kind in _with_subclasses(paddle.optimizer.Optimizer):
            for name in vars(kind).keys() & {"step", "minimize"}:
                stack.enter_context(replaced(kind, name, stepping(vars(kind)[name])))
        stack.enter_context(watching_collectives(listener))
        yield


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
