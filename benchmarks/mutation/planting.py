"""List the calls of any torch model, and change one of them without touching its source."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

Function = Callable[..., Any]


@dataclass(frozen=True)
class Site:
    """One call, as a run made it."""

    module: str
    position: int
    """Among the calls of this function that the module makes itself."""
    function: Function
    args: tuple
    kwargs: dict
    result: Any

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")


class _Intercepting(TorchFunctionMode):
    def __init__(self, handle: Function) -> None:
        self.handle = handle

    def __torch_function__(self, function: Function, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if sys._getframe(1).f_globals["__name__"].startswith("onnxdiff"):  # The recorder looks at tensors too.
            return function(*args, **kwargs or {})
        return self.handle(function, args, kwargs or {})


@contextmanager
def _intercepted(model: torch.nn.Module, handle: Function, only: str | None = None) -> Iterator[None]:
    """`handle` makes the calls of the module `only`, or of all. Every other module runs as it would."""
    stack: list[str] = []
    counts: Counter = Counter()
    active = ExitStack()

    def counted(function: Function, args: tuple, kwargs: dict) -> Any:
        counts[stack[-1], function] += 1
        return handle(stack[-1], counts[stack[-1], function], function, args, kwargs)

    def move(entered: str | None) -> None:
        active.close()
        stack.pop() if entered is None else stack.append(entered)
        if not stack:
            counts.clear()
        elif only in (None, stack[-1]):
            active.enter_context(_Intercepting(counted))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: move(name)))
            hooks.enter_context(module.register_forward_hook(lambda *_: move(None), always_call=True))
        yield


def sites_of(model: torch.nn.Module, run: Callable[[], Any]) -> list[Site]:
    """The calls that give a floating-point tensor."""
    sites = []

    def note(module: str, position: int, function: Function, args: tuple, kwargs: dict) -> Any:
        result = function(*args, **kwargs)
        if any(map(is_float, tree_leaves(result))) and function.__name__ not in ("__get__", "requires_grad_"):
            sites.append(Site(module, position, function, args, kwargs, result))
        return result

    with _intercepted(model, note):
        run()
    return sites


@contextmanager
def call_replaced(model: torch.nn.Module, site: Site, replacement: Function) -> Iterator[None]:
    def make(module: str, position: int, function: Function, args: tuple, kwargs: dict) -> Any:
        return (replacement if (function, position) == (site.function, site.position) else function)(*args, **kwargs)

    with _intercepted(model, make, site.module):
        yield


@contextmanager
def weight_replaced(model: torch.nn.Module, name: str, values: torch.Tensor) -> Iterator[None]:
    weight = model.state_dict()[name]
    before = weight.clone()
    weight.copy_(values)
    try:
        yield
    finally:
        weight.copy_(before)


def in_float64() -> TorchFunctionMode:
    """Models that cast to float32 themselves, as in a normalisation, stay in float64."""

    def widened(function: Function, args: tuple, kwargs: dict) -> Any:
        args, kwargs = tree_map(lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs))
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs)

    return _Intercepting(widened)


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
