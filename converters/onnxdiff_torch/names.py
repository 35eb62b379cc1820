"""Name a call as its user wrote it: a function, a tensor method, or the built-in layer whose main call it is."""

import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch

_NAMESPACES = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.autograd")
_BETWEEN_LAYER_AND_MODE = ("torch.nn.functional", "torch.overrides", "torch._jit_internal", "torch._tensor")


def short_name(function: Callable[..., Any]) -> str:
    """`conv2d`, `__getitem__`, an attribute's name for its getter, or `library::name` for a registered operator."""
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        descriptor = function.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "fget", descriptor).__name__
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    return function._qualified_op_name if isinstance(function, torch._ops.OpOverloadPacket) else name


def public_name(function: Callable[..., Any]) -> str:
    name = short_name(function)
    if "::" in name:
        return f"torch.ops.{name.replace('::', '.')}"
    if (known := _public_names().get(function)) is not None:
        return known
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    if owner in ("Tensor", "TensorBase", "getset_descriptor", "property"):
        return f"torch.Tensor.{name}"
    return f"{getattr(function, '__module__', None) or 'torch'}.{name}"


def calling_layer(frame: FrameType | None) -> torch.nn.Module | None:
    """The built-in layer whose own code is making the call, which a user's hook on that layer is not."""
    while frame is not None and frame.f_globals.get("__name__") in _BETWEEN_LAYER_AND_MODE:
        frame = frame.f_back
    if frame is None or not frame.f_globals.get("__name__", "").startswith("torch.nn.modules."):
        return None
    layer = frame.f_locals.get("self")
    return layer if isinstance(layer, torch.nn.Module) else None


def layer_name(layer: torch.nn.Module, function_name: str) -> str | None:
    """The layer's public name if this is its main call, and not one that prepares for it."""
    kind = next(each for each in type(layer).__mro__ if getattr(torch.nn, each.__name__, None) is each).__name__
    namespace, _, name = function_name.rpartition(".")
    plain = name.removesuffix("_with_indices").replace("_tanh", "").replace("_relu", "").replace("_", "")
    only_call = namespace == "torch.nn.functional" and name != "pad" and next(layer.children(), None) is None
    return f"torch.nn.{kind}" if only_call or (len(plain) > 2 and plain in kind.lower()) else None


@cache
def _public_names() -> dict[Any, str]:
    """Later namespaces win, so that `conv2d` is named as a function of `torch.nn.functional`."""
    names: dict[Any, str] = {}
    owners = [(namespace, vars(sys.modules[namespace])) for namespace in _NAMESPACES]
    for namespace, members in [*owners, ("torch.Tensor", vars(torch.Tensor))]:
        for name, member in members.items():
            own = getattr(member, "__name__", None) if type(member).__name__.endswith(("function", "method")) else None
            if own is not None and (member not in names or own == name):
                names[member] = f"{namespace}.{name}"
    return names
