"""A call's arguments, named and with the tensors taken out, so that it can be made again on others."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from onnxdiff.converter import Arguments
from onnxdiff_paddle.tensors import dtype_name

# Paddle's decorators accept torch's keywords, which its signatures do not show.
_KEYWORD_ALIASES = {
    "input": ("x", "arr"),
    "tensors": ("x",),
    "other": ("y",),
    "dim": ("axis", "axes"),
    "dimension": ("axis",),
    "exponent": ("y",),
    "lambd": ("threshold",),
    "ord": ("p",),
    "output_size": ("output_sizes",),
    "kernel_size": ("kernel_sizes",),
    "return_indices": ("return_mask",),
    "target": ("label",),
    "x1": ("x",),
    "x2": ("y",),
    "dims": ("axis", "perm"),
    "size": ("shape",),
    "eps": ("epsilon",),
    "start_dim": ("start_axis",),
    "end_dim": ("stop_axis",),
}
# They also accept these lists spread out, as in `x.reshape(2, 3)`.
_SPREADABLE = frozenset({"shape", "shape_or_dtype", "size", "dims", "repeat_times"})
_NOISE = frozenset({"name", "out", "device", "place", "pin_memory"})


class Indescribable(Exception):
    """A value that has no text by which another process could recognise it."""


@dataclass(frozen=True)
class Slot:
    """Where the operand of this index stood."""

    index: int


@dataclass(frozen=True)
class Template:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    places: Mapping[str, int | slice | str]
    """For each given argument's name, its position, its positions if it was spread out, or its keyword."""
    defaults: Mapping[str, Any]
    roles: tuple[str, ...]

    def arguments(self) -> dict[str, Any]:
        named = {name: _at(place, self.args, self.kwargs) for name, place in self.places.items()}
        unset = {name: value for name, value in self.defaults.items() if name not in named}
        return {
            name: to_json(value)
            for name, value in {**named, **unset}.items()
            if name not in _NOISE and not _only_tensors(value)
        }

    def key(self) -> str:
        kwargs = {name: value for name, value in self.kwargs.items() if name != "name"}
        return fingerprint([self.args, kwargs])

    def fill(self, operands: Sequence[Any], overrides: Arguments) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(self.args), dict(self.kwargs)
        recorded = self.arguments() if overrides else {}
        for name, value in overrides.items():
            # JSON cannot spell a slice or a tensor, so an argument that is not changed keeps its own form.
            if name in recorded and recorded[name] == value:
                continue
            place = self.places.get(name, name)
            if isinstance(place, str):
                kwargs[place] = value
            else:
                args[place] = value
        return _map((args, kwargs), "", lambda leaf, _: operands[leaf.index] if isinstance(leaf, Slot) else leaf)  # type: ignore[no-any-return]


def take_apart(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, skip: int = 0
) -> tuple[Template, list[paddle.Tensor]]:
    """Split a call into its template and its operands. `skip` parameters of the function are given elsewhere."""
    parameters = _parameters(function)[skip:]
    places = _places(parameters, args, kwargs)
    roles: list[str] = []
    operands: list[paddle.Tensor] = []

    def take(leaf: Any, role: str) -> Any:
        if isinstance(leaf, paddle.Tensor):
            roles.append(role)
            operands.append(leaf)
            return Slot(len(operands) - 1)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    hollow_args, hollow_kwargs = list(args), dict(kwargs)
    for name, place in places.items():
        hollow = _map(_at(place, args, kwargs), name, take)
        if isinstance(place, str):
            hollow_kwargs[place] = hollow
        else:
            hollow_args[place] = hollow
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return Template(tuple(hollow_args), hollow_kwargs, places, defaults, tuple(roles)), operands


@lru_cache(maxsize=4096)
def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled functions have no signature.
        return []


def _places(
    parameters: Sequence[inspect.Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, int | slice | str]:
    """In the order of the signature, so that the order of the operands does not depend on that of the keywords."""
    positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    places: dict[str, int | slice | str] = {}
    for index, value in enumerate(args):
        if index >= len(positional):
            places[f"arg{index}"] = index
            continue
        name, rest = positional[index].name, args[index:]
        spread = len(rest) > 1 and all(type(item) is int for item in rest)
        is_last = all(p.default is not p.empty or p.kind == p.VAR_POSITIONAL for p in positional[index + 1 :])
        if name == "perm" and spread and len(rest) == 2:
            places |= {"dim0": index, "dim1": index + 1}
            break
        if positional[index].kind == inspect.Parameter.VAR_POSITIONAL or (spread and name in _SPREADABLE and is_last):
            places[name] = slice(index, None)
            break
        places["x" if name in ("self", "var") and isinstance(value, paddle.Tensor) else name] = index
    order = [p.name for p in parameters]
    named = {next((n for n in (key, *_KEYWORD_ALIASES.get(key, ())) if n in order), key): key for key in kwargs}
    return places | dict(sorted(named.items(), key=lambda item: [*order, item[0]].index(item[0])))


def _at(place: int | slice | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return kwargs[place] if isinstance(place, str) else args[place]


def _map(value: Any, path: str, change: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_map(item, f"{path}.{index}", change) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, dict):
        return {key: _map(item, f"{path}.{key}", change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_map([value.start, value.stop, value.step], path, change))
    return change(value, path)


def _only_tensors(value: Any) -> bool:
    return isinstance(value, Slot) or (
        isinstance(value, list | tuple) and bool(value) and all(map(_only_tensors, value))
    )


def to_json(value: Any) -> Any:
    match value:
        case np.generic():
            return to_json(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple() | range():
            return [to_json(item) for item in value]
        case dict():
            return {str(key): to_json(item) for key, item in value.items()}
        case Slot():
            return "tensor"
        case slice():
            parts = [value.start, value.stop, *([] if value.step is None else [value.step])]
            return ":".join("" if part is None else str(to_json(part)) for part in parts)
        case np.ndarray():
            return to_json(value.tolist()) if value.size <= 16 else f"{value.dtype} array of shape {list(value.shape)}"
        case core.DataType() | core.VarDesc.VarType() | np.dtype() | core.Place() | complex():
            return dtype_name(value)
    return "..." if value is ... else getattr(value, "__name__", type(value).__name__)


def fingerprint(value: Any) -> str:
    """Text that is equal only for values that mean the same to Paddle: `1` is not `1.0`, nor a list a tuple."""
    match value:
        case list() | tuple():
            return ("[{}]" if isinstance(value, list) else "({})").format(",".join(map(fingerprint, value)))
        case dict():
            return "{" + ",".join(f"{key}:{fingerprint(value[key])}" for key in sorted(value, key=str)) + "}"
        case slice():
            return f"slice{fingerprint((value.start, value.stop, value.step))}"
        case np.ndarray() | np.generic() if value.dtype != object:
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        case None | bool() | int() | float() | complex() | str() | range() | Slot():
            return repr(value)
        case core.DataType() | core.VarDesc.VarType() | np.dtype() | core.Place():
            return str(value)
        case FunctionType() | type() if value.__module__.partition(".")[0] in ("paddle", "numpy", "builtins"):
            return f"{value.__module__}.{value.__qualname__}"
    if value is ...:
        return "..."
    raise Indescribable(type(value).__name__)
