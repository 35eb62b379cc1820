"""Watch the gradients, the optimizer's steps and the collectives of the user's own loop."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

from onnxdiff.capture.converter import LoopListener, NotEvaluable, Operation
from onnxdiff_paddle.listener import current_listener
from onnxdiff_paddle.patches import diverted, replaced
from onnxdiff_paddle.training import optimizer

Function = Callable[..., Any]


def watch_gradient(tensor: paddle.Tensor, tell: Callable[[paddle.Tensor], None]) -> Callable[[], object]:
    return tensor.register_hook(lambda found: tell(found) if found is not None and found.is_dense() else None).remove


def gradient(tensor: paddle.Tensor) -> paddle.Tensor | None:
    return tensor._grad_ivar()


def rank() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def unwrapped(model: paddle.nn.Layer) -> paddle.nn.Layer:
    return model._layers if isinstance(model, paddle.DataParallel) else model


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
        for function in (dist.all_reduce, dist.all_gather):
            stack.enter_context(diverted(function, partial(_collective, listener)))
        yield


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _collective(loop: LoopListener, function: Function) -> Function:
    name, signature = f"paddle.distributed.{function.__name__}", inspect.signature(function)

    def hook(*args: Any, **kwargs: Any) -> Any:
        given, results = signature.bind(*args, **kwargs).arguments, []
        gathers = "tensor_list" in given
        if not gathers:
            loop.reducing(name, given["tensor"])
        if (listener := current_listener()) is None:
            return function(*args, **kwargs)

        def proceed() -> Any:
            results.append(function(*args, **kwargs))
            return given["tensor_list" if gathers else "tensor"]

        operation = Operation(name, ("tensor",), {}, _not_replayed, None, writes=() if gathers else (0,))
        listener.call(operation, [given["tensor"]], proceed)
        return results[0]

    return hook


def _not_replayed(*_: Any) -> Any:
    raise NotEvaluable("a collective needs the other ranks")
