"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

from onnxdiff.converter import LoopListener, select
from onnxdiff_paddle.listener import loop_recorder
from onnxdiff_paddle.patches import diverted, replaced
from onnxdiff_paddle.training import optimizer

Function = Callable[..., Any]
BYPASSED = ("paddle.distributed.fleet.recompute", "paddle.jit")
# The functions of `paddle.distributed` call these. For each, the names of the arguments that it reads and writes.
_COLLECTIVES = {
    "all_reduce": ("tensor", "tensor"),
    "all_gather": ("tensor", "tensor_or_tensor_list"),
    "broadcast": ("tensor", "tensor"),
    "reduce_scatter": ("tensor_or_tensor_list", "tensor"),
    "alltoall": ("in_tensor_or_tensor_list", "out_tensor_or_tensor_list"),
    "alltoall_single": ("in_tensor", "out_tensor"),
    "send": ("tensor", "tensor"),
    "recv": ("tensor", "tensor"),
}
_REDUCTIONS = {getattr(dist.ReduceOp, name.upper()): name for name in ("sum", "max", "min", "prod", "avg")}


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
        for name in _COLLECTIVES:
            stack.enter_context(diverted(getattr(dist.stream, name), partial(_collective, listener)))
        yield


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _collective(loop: LoopListener, function: Function) -> Function:
    name, signature = f"paddle.distributed.{function.__name__}", inspect.signature(function)
    source, target = _COLLECTIVES[function.__name__]

    def hook(*args: Any, **kwargs: Any) -> Any:
        if (recorder := loop_recorder()) is None:
            if function.__name__ == "all_reduce":
                loop.reducing(name, args[0] if args else kwargs["tensor"])
            return function(*args, **kwargs)
        given, results = signature.bind(*args, **kwargs).arguments, []

        def proceed() -> Any:
            results.append(task := function(*args, **kwargs))
            if task is not None and not given.get("sync_op", True) and function.__name__ not in ("send", "recv"):
                task.wait()
            return given[target]

        arguments = {
            "op": _REDUCTIONS.get(given.get("op", dist.ReduceOp.SUM)),
            "group": list(given["group"].ranks if given.get("group") else range(dist.get_world_size())),
            "src": given.get("src"),
        }
        recorder.exchange(name, select(given[source], lambda x: isinstance(x, paddle.Tensor)), arguments, proceed)
        return results[0]

    return hook
