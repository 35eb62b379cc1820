"""Show a model under `fully_shard` as the data parallelism that it is: its calls read the gathered weights."""

import sys
from collections.abc import Callable
from typing import Any

from onnxdiff.converter import NotEvaluable
from onnxdiff_torch import distributed
from onnxdiff_torch.listening import loop_recorder


def hooks() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Each with the class and the name of the method that it goes around."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    return [
        (FSDPState, "_lazy_init", _unrecorded),
        (FSDPParamGroup, "unshard", _unrecorded),
        (FSDPParamGroup, "reshard", _unrecorded),
        (FSDPParamGroup, "wait_for_unshard", _gathering),
    ]


def shard_of(tensor: Any) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    if not distributed.is_dtensor(tensor) or len(tensor.placements) > 1:
        raise NotEvaluable("weights that are fully sharded over a mesh of several axes are not judged")
    mesh, axis = tensor.device_mesh, tensor.placements[0].dim
    rows = -(-tensor.shape[axis] // mesh.size())  # as torch.chunk cuts them
    start = rows * mesh.get_local_rank()
    return tuple(tensor.shape), (*[slice(None)] * axis, slice(start, start + rows))


def _unrecorded(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (recorder := loop_recorder()) is None:
        return own(*args, **kwargs)
    with recorder.paused():
        return own(*args, **kwargs)


def _gathering(own: Callable[..., Any], group: Any) -> None:
    _unrecorded(own, group)
    if recorder := loop_recorder():
        for each in group.fsdp_params:
            recorder.gathered(each.sharded_param, each.unsharded_param)
