"""Tell of collectives, and of what a DTensor does on this rank. Nothing here communicates on its own account."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from onnxdiff.converter import LoopRecorder, select

_FUNCTIONAL = "_c10d_functional::"
_WAITING = (f"{_FUNCTIONAL}wait_tensor", f"{_FUNCTIONAL}_wrap_tensor_autograd")
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_p2p_ops")
_OPERAND = ("tensor", "input_tensor", "input")
_TARGET = ("tensor_list", "output_tensor", "output", "tensor")


def is_dtensor(candidate: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(candidate, getattr(module, "DTensor", ()))


def is_wrapper(candidate: object) -> bool:
    return type(candidate).__name__ == "AsyncCollectiveTensor" or is_dtensor(candidate)


def local(tensor: Any) -> torch.Tensor:
    """This rank's own data, inside a DTensor or the result of a collective."""
    while type(tensor) is not torch.Tensor and is_wrapper(tensor):
        tensor = tensor._local_tensor if is_dtensor(tensor) else tensor.elem
    return tensor


def cut_like(gradient: Any, placements: Sequence[Any]) -> torch.Tensor:
    """DTensor may give a shard the whole gradient. Cutting this rank's piece from that takes no collective."""
    if not (placements and is_dtensor(gradient)):
        return gradient
    wanted = [
        y if x.is_replicate() and y.is_shard() else x for x, y in zip(gradient.placements, placements, strict=True)
    ]
    return gradient.detach().redistribute(placements=wanted)


def is_exchange(function: Callable[..., Any], name: str) -> bool:
    return name.startswith(_FUNCTIONAL) or getattr(function, "__module__", "") == "torch.distributed.distributed_c10d"


def exchange(listener: LoopRecorder, function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An asynchronous collective is waited for at once, so that its result can be stored."""
    if name in _WAITING:
        return function(*args, **kwargs)
    functional, name = name.startswith(_FUNCTIONAL), name.removeprefix(_FUNCTIONAL)
    if functional:
        names = [each.name for each in getattr(function, "default", function)._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        group = given.get("group_name")
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    else:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        group = given.get("group")
    operands = select(next((given[key] for key in _OPERAND if key in given), args), torch.is_tensor)
    results = []

    def proceed() -> Any:
        results.append(result := function(*args, **kwargs))
        if name in _POINT_TO_POINT:
            return operands
        if functional:
            return [torch.ops._c10d_functional.wait_tensor(each) for each in select(result, torch.is_tensor)]
        if result is not None:
            result.wait()
        return next((given[key] for key in _TARGET if given.get(key) is not None), operands)

    reduction = given.get("op", given.get("reduce_op", "sum"))
    arguments = {
        "op": str(getattr(reduction, "op", reduction)).rpartition(".")[2].lower(),
        "group": dist.get_process_group_ranks(group or dist.group.WORLD),
        "src": given.get("src"),
    }
    listener.exchange(f"torch.distributed.{name}", operands, arguments, proceed)
    return results[0]


class LocalCalls(TorchDispatchMode):
    """Lets DTensor pick its local operators and collectives, and shows those to `tell`."""

    def __init__(self, tell: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if select((args, kwargs), is_wrapper):
            return NotImplemented
        # DTensor works out the shapes by running the operator on tensors that have no values.
        faked = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if faked or any(type(x).__name__ == "FakeTensor" or x.is_meta for x in select(args, torch.is_tensor)):
            return func(*args, **kwargs)
        return self._tell(func, args, kwargs)
