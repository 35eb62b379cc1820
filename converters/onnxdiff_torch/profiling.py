"""The GPU kernels that some code launches."""

from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import profile


def kernels(run: Callable[[], object]) -> list[str]:
    return [name for name in events(run, DeviceType.CUDA) if not name.startswith(("Memcpy", "Memset"))]


def events(run: Callable[[], object], device: DeviceType) -> list[str]:
    _wait_for_gpu()
    with profile() as profiler:
        run()
        _wait_for_gpu()
    return [event.name for event in profiler.events() or () if event.device_type == device]


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
