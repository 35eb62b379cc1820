"""The autocast state of a thread, and what it did to a call's operands."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onnxdiff.converter import Example
from onnxdiff_torch.tensors import to_tensor

State = tuple[tuple[str, torch.dtype], ...]
"""The device types on which it is on, each with its dtype."""

_DEVICES = ("cpu", "cuda")


def autocast_state() -> State:
    return tuple((each, torch.get_autocast_dtype(each)) for each in _DEVICES if torch.is_autocast_enabled(each))


@contextmanager
def autocasting(state: State) -> Iterator[None]:
    """Exactly this state, whatever the thread had. The cache is off: it would keep casts of weights that we change."""
    dtypes = dict(state)
    with ExitStack() as stack:
        for device in _DEVICES:
            if device in dtypes or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtypes.get(device), device in dtypes, cache_enabled=False))
        yield


def computing_dtypes(example: Example) -> tuple[torch.dtype, ...]:
    """The dtype in which each operand reaches the kernel, as seen in a replay on the call's own device.

    The export runs on the CPU, where autocast has other rules than on a GPU. So it makes these casts itself.
    """
    pairs = zip(example.operands, example.traits, strict=True)
    operands = [to_tensor(array, traits.device) for array, traits in pairs]
    with _Casts(operands) as casts:
        results = example.outputs(operands, torch.is_tensor)
    # Softmax and its kin get no cast on a GPU, but an argument that widens their result.
    floats = [dtype for dtype in casts.dtypes if dtype.is_floating_point]
    widened = results[0].dtype == torch.float32 and floats and all(dtype.itemsize == 2 for dtype in floats)
    return tuple(torch.float32 if widened and dtype.is_floating_point else dtype for dtype in casts.dtypes)


class _Casts(TorchDispatchMode):
    """Notes the casts that come before anything else is done with an operand."""

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.dtypes = [operand.dtype for operand in operands]
        self._unused = {id(operand): position for position, operand in enumerate(operands)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for position in [self._unused.pop(id(each)) for each in args if id(each) in self._unused]:
            if func is torch.ops.aten._to_copy.default and result.is_floating_point():
                self.dtypes[position] = result.dtype
        return result
