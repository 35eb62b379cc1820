"""Name a call's arguments and fill in its defaults, for Python functions and for torch's built-in ones."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Number
from typing import Any, NamedTuple

import torch

_NUMPY_SPELLING = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
_WITHOUT_SCHEMA = {
    "__getitem__": ("input", "index"),
    "__setitem__": ("input", "index", "value"),
    "tensor": ("data",),
    "as_tensor": ("data", "dtype", "device"),
    "asarray": ("data",),
    "new_tensor": ("input", "data"),
    "type": ("input", "dtype"),
}
_NOT_IN_SCHEMA = ("out", "requires_grad")
_SCALAR_TYPES: dict[str, type | tuple[type, ...]] = {
    "int": (Number, torch.dtype, torch.layout, torch.memory_format),
    "float": Number,
    "number": Number,
    "bool": bool,
    "str": str,
    "Device": (str, int, torch.device),
}


@dataclass(frozen=True)
class Binding:
    """The names of one call's arguments."""

    positional: tuple[str, ...]
    keywords: Mapping[str, str]
    """Names by the keyword that the caller wrote."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gathered: bool = False
    """The last positional name stands for all the remaining arguments, as in `x.view(2, 3)`."""


def bind(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
    if name == "einsum":
        return Binding(("equation", "operands"), {}, gathered=True)
    signature = None if name.startswith("__") else _signature(function)
    if signature is not None and (binding := _bind_signature(signature, args, kwargs)):
        return binding
    if name == "where" and function is torch.Tensor.where:
        return Binding(("input", "condition", "other")[: len(args)], {key: key for key in kwargs})
    if name == "to" and len(args) == 2 and type(args[1]) is int:  # A GPU's number, which a schema takes for a dtype.
        return Binding(("input", "device"), {key: key for key in kwargs})
    schemas = () if name in _WITHOUT_SCHEMA or name.startswith("__") else _schemas(name)
    for schema in schemas:
        if binding := _bind_schema(schema, args, kwargs):
            return binding
    known = _WITHOUT_SCHEMA.get(name) or (("input", "other") if len(args) <= 2 else ("input",))
    positional = tuple(known[index] if index < len(known) else f"arg{index}" for index in range(len(args)))
    return Binding(positional, {key: key for key in kwargs})


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    if not inspect.isfunction(function):
        return None
    # Pooling functions pick one of two implementations by a flag, and hide their signature in the closure.
    function = inspect.getclosurevars(function).nonlocals.get("if_false", function)
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def _bind_signature(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding | None:
    parameters = list(signature.parameters.values())
    if not parameters or (parameters[0].kind == parameters[0].VAR_POSITIONAL and parameters[0].name == "args"):
        return None
    by_position = [each for each in parameters if each.kind <= each.VAR_POSITIONAL][: len(args)]
    gathered = bool(by_position) and by_position[-1].kind == inspect.Parameter.VAR_POSITIONAL
    if len(by_position) < len(args) and not gathered:
        return None
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Binding(tuple(_spelt(each.name) for each in by_position), {key: key for key in kwargs}, defaults, gathered)


class _Parameter(NamedTuple):
    kind: str
    keyword_only: bool
    optional: bool
    default: Any


@cache
def _schemas(name: str) -> tuple[dict[str, _Parameter], ...]:
    """Each overload's parameters by name. Reading them from torch takes longer than most calls do."""
    qualified = name if "::" in name else f"aten::{name}"
    schemas = torch._C._jit_get_schemas_for_operator(qualified)
    return tuple(
        {_spelt(argument.name): _parameter(argument) for argument in schema.arguments}
        for schema in schemas
        if not any(argument.is_out for argument in schema.arguments)
    )


def _parameter(argument: Any) -> _Parameter:
    kind = str(argument.type)
    optional = argument.has_default_value() or kind.startswith("Optional")
    return _Parameter(kind, argument.kwarg_only, optional, argument.default_value)


def _bind_schema(by_name: Mapping[str, _Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding | None:
    names = [name for name, argument in by_name.items() if not argument.keyword_only]
    last = len(names) - 1
    gathered = last in (0, 1) and len(args) > len(names) and by_name[names[last]].kind == "List[int]"
    values = [*args[:last], args[last:]] if gathered else list(args)
    keywords = {key: key if key in by_name else _NUMPY_SPELLING.get(key, key) for key in kwargs}
    given = dict(zip(names, values, strict=False))
    if given.keys() & keywords.values():
        return None
    given |= {keywords[key]: value for key, value in kwargs.items() if key not in _NOT_IN_SCHEMA}
    if len(values) > len(names) or not given.keys() <= by_name.keys():
        return None
    defaults = {}
    for name, argument in by_name.items():
        if name in given:
            if not _fits(given[name], argument.kind):
                return None
        elif argument.optional:
            defaults[name] = argument.default
        else:
            return None
    return Binding(tuple(names[: len(values)]), keywords, defaults, gathered)


def _fits(value: Any, kind: str) -> bool:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _fits(value, inner)
    if outer == "List":
        if isinstance(value, list | tuple):
            return all(_fits(each, inner) for each in value)
        return inner == "int" and isinstance(value, int) and not isinstance(value, bool)
    if outer == "Tensor":
        return isinstance(value, torch.Tensor)
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and outer in ("int", "float", "number")
    return isinstance(value, _SCALAR_TYPES.get(outer, object))


def _spelt(name: str) -> str:
    return "input" if name == "self" else name
