"""Tell of the collectives in the user's own loop.

`paddle.distributed` and the layers of `fleet` all end in a method of the process group, or in a kernel that
communicates by itself. So those are hooked, and no function above them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.communication.group import _GroupManager

from onnxdiff.converter import LoopListener, select
from onnxdiff_paddle.listener import loop_recorder
from onnxdiff_paddle.patches import replaced
from onnxdiff_paddle.tensors import is_tensor

Function = Callable[..., Any]

# For each method of a process group: the collective, and the positions of the arguments that it reads and writes.
METHODS = {
    "all_reduce": ("all_reduce", 0, 0),
    "allreduce": ("all_reduce", 0, 0),
    "all_gather": ("all_gather", 1, 0),
    "all_gather_into_tensor": ("all_gather", 1, 0),
    "reduce_scatter": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor": ("reduce_scatter", 1, 0),
    "broadcast": ("broadcast", 0, 0),
    "reduce": ("reduce", 0, 0),
    "all_to_all": ("alltoall", 1, 0),
    "all_to_all_tensor": ("alltoall", 1, 0),
    "all_to_all_single": ("alltoall_single", 1, 0),
    "alltoall": ("alltoall", 0, 1),
    "alltoall_single": ("alltoall_single", 0, 1),
    "send": ("send", 0, 0),
    "recv": ("recv", 0, 0),
}
# For each kernel of `_C_ops`: the collective, and its parameters as far as they matter.
KERNELS = {
    "all_reduce": ("all_reduce", "x ring op"),
    "all_reduce_": ("all_reduce", "x ring op"),
    "mp_allreduce_sum": ("all_reduce", "x ring"),
    "c_concat": ("c_concat", "x rank ranks ring"),
    "c_softmax_with_cross_entropy": ("c_softmax_with_cross_entropy", "x label ignore_index ring"),
}
_ON_CALC_STREAM = "_on_calc_stream"
_REDUCTIONS = {getattr(dist.ReduceOp, name.upper()): name for name in ("sum", "max", "min", "prod", "avg")}


@contextmanager
def watching_collectives(loop: LoopListener) -> Iterator[None]:
    """Inside a recorded call each collective is an exchange. Outside, the loop is told of each all-reduce."""
    with ExitStack() as stack:
        for name in list(vars(core.ProcessGroup)):
            if name.removesuffix(_ON_CALC_STREAM) in METHODS:
                stack.enter_context(replaced(core.ProcessGroup, name, _method_hook(loop, name)))
        for name in vars(paddle._C_ops).keys() & KERNELS.keys():
            stack.enter_context(replaced(paddle._C_ops, name, _kernel_hook(name)))
        yield


def _method_hook(loop: LoopListener, name: str) -> Function:
    method = getattr(core.ProcessGroup, name)
    collective, *positions = METHODS[name.removesuffix(_ON_CALC_STREAM)]
    public = f"paddle.distributed.{collective}"
    # A send may wait for a rank that first waits for this one. The calculation stream keeps its own order.
    waits = collective not in ("send", "recv") and not name.endswith(_ON_CALC_STREAM)

    def hook(process_group: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if (recorder := loop_recorder()) is None:
            if collective == "all_reduce":
                loop.reducing(public, given[0])
            return method(process_group, *args, **kwargs)
        source, target = (given[position] for position in positions)
        if name == "all_gather" and len(given) == 2:  # Its older form takes the input first.
            source, target = target, source
        tasks = []

        def proceed() -> Any:
            tasks.append(method(process_group, *args, **kwargs))
            if waits:
                tasks[0].wait()
            return target

        ranks = next((x.ranks for x in _GroupManager.group_map_by_id.values() if x.process_group is process_group), ())
        arguments = {
            "op": next((each.name.lower() for each in given if isinstance(each, core.ReduceOp)), "sum"),
            "group": list(ranks),
            "src": ranks[given[1]] if collective == "broadcast" and ranks else None,
        }
        recorder.exchange(public, select(source, is_tensor), arguments, proceed)
        return tasks[0]

    return hook


def _kernel_hook(name: str) -> Function:
    kernel, (collective, parameters) = getattr(paddle._C_ops, name), KERNELS[name]

    def hook(*args: Any, **kwargs: Any) -> Any:
        if (recorder := loop_recorder()) is None:
            return kernel(*args, **kwargs)
        given, results = dict(zip(parameters.split(), args, strict=False)), []

        def proceed() -> Any:
            results.append(kernel(*args, **kwargs))
            # The loss comes after this rank's piece of the softmax, which only the backward pass reads.
            return select(results[0], is_tensor)[-1]

        group = _GroupManager.group_map_by_id.get(given["ring"])
        arguments = {
            "op": _REDUCTIONS[given.get("op", dist.ReduceOp.SUM)],
            "group": list(group.ranks if group else ()),
            "ignore_index": given.get("ignore_index"),
        }
        recorder.exchange(f"paddle.distributed.{collective}", select(args, is_tensor), arguments, proceed)
        return results[0]

    return hook
