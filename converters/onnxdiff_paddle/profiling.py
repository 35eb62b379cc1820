"""The GPU kernels that some code launches."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.profiler import Profiler, TracerEventType, profiler
from paddle.profiler.profiler_statistic import get_device_nodes

from onnxdiff_paddle.patches import replaced


def kernels(run: Callable[[], object]) -> list[str]:
    result = profiled(run)
    nodes = [node for thread in result.get_data().values() for node in get_device_nodes(thread)]
    return [node.name for node in sorted(nodes, key=lambda node: node.start_ns) if node.type == TracerEventType.Kernel]


def profiled(run: Callable[[], object]) -> Any:
    """The result owns its events. Reading one after the result is gone crashes the process."""
    # By default a profiler writes a trace into the working folder, and wraps every optimizer's `step` for good.
    with replaced(profiler, "wrap_optimizers", lambda: None), Profiler(on_trace_ready=lambda _: None) as session:
        run()
        if paddle.get_device().startswith("gpu"):
            paddle.device.synchronize()
    return session.profiler_result
