"""How to write a recorded function call into a static program, where tensors are never changed in place."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

Function = Callable[..., Any]


def writes_in_place(name: str) -> bool:
    return name.endswith("__setitem__") or name.endswith(".set_value") or (name.endswith("_") and name[-2] != "_")


def static_spelling(name: str, function: Function) -> Function:
    """The function to call on static values. That of an in-place call returns what the eager one writes."""
    namespace, _, short = name.rpartition(".")
    if short in _SPELLINGS and namespace in ("paddle", "paddle.Tensor"):
        return _SPELLINGS[short]
    if short in _KERNELS and namespace == "paddle._C_ops":
        return _KERNELS[short]
    if writes_in_place(name):
        homes = {"paddle.nn.functional": paddle.nn.functional, "paddle._C_ops": paddle._C_ops}
        return getattr(homes.get(namespace, paddle), short[:-1])
    if namespace == "paddle.Tensor" and short.startswith("__"):
        return getattr(paddle.pir.Value, short)
    return function


def _same(x: Any, *_args: Any, **_kwargs: Any) -> Any:
    return x


def _cast(dtype: str) -> Function:
    return lambda x: paddle.cast(x, dtype)


def _overwrite(x: Any, source: Any, *_args: Any, **_kwargs: Any) -> Any:
    return paddle.expand(paddle.cast(paddle.assign(source), x.dtype), x.shape)


def _view(x: Any, *shape: Any, shape_or_dtype: Any = None) -> Any:
    return paddle.reshape(x, shape_or_dtype or (list(shape) if len(shape) > 1 or type(shape[0]) is int else shape[0]))


def _to(x: Any, *args: Any, **kwargs: Any) -> Any:
    """The device is no part of a fragment."""
    for target in (*args, *kwargs.values()):
        if isinstance(target, paddle.pir.Value):
            return paddle.cast(x, target.dtype)
        if isinstance(target, core.DataType | core.VarDesc.VarType) or (isinstance(target, str) and target in _DTYPES):
            return paddle.cast(x, target)
    return x


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    first = start % input.shape[dim]
    return paddle.slice(input, [dim], [first], [first + length])


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return paddle.matmul(x, weight) if bias is None else paddle.matmul(x, weight) + bias


def _own_rows(table: Any, ids: Any, start: int, *_: Any) -> Any:
    """A lookup in one rank's rows of a table. The ids of the other ranks give zeros."""
    rows = ids - start
    inside = paddle.logical_and(rows >= 0, rows < table.shape[0])
    found = paddle.nn.functional.embedding(rows * paddle.cast(inside, rows.dtype), table)
    return found * paddle.cast(inside, table.dtype).unsqueeze(-1)


# Kernels that paddle2onnx does not know. A library that wraps `F.linear` shows the first, and `fleet` calls the others.
_KERNELS: dict[str, Function] = {
    "linear": _linear,
    "c_identity": _same,
    "c_split": lambda x, rank, ranks, *_: paddle.split(x, ranks, -1)[rank],
    "c_embedding": _own_rows,
}
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_CAST_METHODS = {
    **{dtype: dtype for dtype in _DTYPES},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}
_SPELLINGS: dict[str, Function] = {
    **dict.fromkeys(("detach", "data", "clone", "contiguous", "cpu", "cuda", "pin_memory"), _same),
    **{method: _cast(dtype) for method, dtype in _CAST_METHODS.items()},
    "astype": lambda x, dtype: paddle.cast(x, dtype),
    "type_as": lambda x, other: paddle.cast(x, other.dtype),
    "to": _to,
    "narrow": _narrow,
    "view": _view,
    "view_as": lambda x, other: paddle.reshape(x, other.shape),
    "expand_as": lambda x, y: paddle.expand(x, y.shape),
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "copy_": _overwrite,
    "data_": _overwrite,
    "set_value": _overwrite,
    "zero_": lambda x: paddle.zeros_like(x),
    "fill_": lambda x, value: paddle.full_like(x, value),
    "__setitem__": lambda x, index, value: paddle.static.setitem(x, index, value),
}
