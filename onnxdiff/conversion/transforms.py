"""Evaluate the transform of a rule. It is written like NumPy, and only the forms below are understood: no code is run.

Shapes are worked out at once, and values only when they are read. Arithmetic is done in float64.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.text import cut
from onnxdiff.storage import limits
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.limits import Refused

_WIDE = np.dtype(np.float64)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def source_names(count: int) -> list[str]:
    return ["x"] if count == 1 else [f"x{number}" for number in range(count)]


def transformed(
    transform: str, sources: Sequence[LazyTensor], numbers: Mapping[str, int], *, name: str | None = None
) -> LazyTensor:
    """The result has the dtype of the first source, unless one of the two is complex. Raises `Refused`.

    With a `name`, so does reading it, if its arithmetic gives NaN or Inf.
    """
    try:
        with np.errstate(all="ignore"):
            result = _value(_parsed(transform), {**numbers, **dict(zip(source_names(len(sources)), sources))})  # noqa: B905
    except SyntaxError as error:
        raise Refused(f"it is no expression: {error.msg}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError, RecursionError) as error:
        raise Refused(f"it does not fit the shapes {[list(each.shape) for each in sources]}: {error}") from None
    if not isinstance(result, LazyTensor):
        raise Refused("it gives no tensor")
    dtype = sources[0].dtype
    if "c" in (dtype.kind, result.dtype.kind):
        dtype = result.dtype
    if result.dtype != dtype and not is_float(dtype):
        raise Refused(f"it computes with {dtype} values, which can only be rearranged")

    def read() -> np.ndarray:
        with np.errstate(all="ignore"):
            array = np.asarray(result.read(), dtype)
            if name and result.dtype != dtype and not np.isfinite(array).all():
                raise Refused(f"the transform for {name} gives values that are not finite in {dtype}")
        return array

    return LazyTensor(result.shape, dtype, read)


@cache
def _parsed(transform: str) -> ast.expr:
    return ast.parse(f"({transform}\n)", mode="eval").body


def _value(node: ast.expr | None, names: Mapping[str, Any]) -> Any:
    def values(nodes: Sequence[ast.expr | None]) -> list[Any]:
        return [_value(each, names) for each in nodes]

    match node:
        case None:
            return None
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            if name not in names:
                raise Refused(f"it uses {name}, and knows only {', '.join(names)}")
            return names[name]
        case ast.Tuple(items) | ast.List(items):
            return tuple(values(items))
        case ast.Slice(start, stop, step):
            return slice(*values([start, stop, step]))
        case ast.UnaryOp(ast.USub(), operand):
            return _computed(operator.neg, *values([operand]))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _computed(_OPERATORS[type(sign)], *values([left, right]))
        case ast.Subscript(tensor, where):
            index = _value(where, names)
            if not all(isinstance(each, int | slice) for each in (index if isinstance(index, tuple) else [index])):
                raise Refused("it has an index that is neither a whole number nor a slice")
            return _view(_value(tensor, names), lambda array: array[index])
        case ast.Attribute(tensor, "T"):
            return _view(_value(tensor, names), np.transpose)
        case ast.Call(ast.Attribute(tensor, "reshape"), arguments, []):
            return _view(_value(tensor, names), operator.methodcaller("reshape", *values(arguments)))
        case ast.Call(ast.Attribute(tensor, "transpose"), arguments, []):
            return _transpose(_value(tensor, names), *values(arguments))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*values(arguments))
    known = ", ".join(["indices", "+ - * /", ".T", ".transpose", ".reshape", *_FUNCTIONS])
    raise Refused(f"{cut(ast.unparse(node), 60)} is none of the forms that a transform may use: {known}")


def _made(shape: Sequence[int], dtype: np.dtype, read: Callable[[], np.ndarray]) -> LazyTensor:
    limits.within(prod(shape), 4 * limits.ELEMENTS, "elements in one tensor")
    return LazyTensor(tuple(shape), dtype, read)


def _view(tensor: LazyTensor, change: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
    shape = change(np.broadcast_to(False, tensor.shape)).shape  # This array takes no memory.
    return LazyTensor(shape, tensor.dtype, lambda: change(tensor.read()))


def _transpose(tensor: LazyTensor, *axes: Any) -> LazyTensor:
    """As in NumPy. Two axes are taken only where torch, which swaps them, means the same."""
    swaps_a_matrix = len(tensor.shape) == 2 and axes[:1] in ((1,), (-1,))
    if len(axes) == 2 and not swaps_a_matrix:
        raise Refused(
            f"transpose{axes} swaps two axes in torch, but here it lists the new order of all axes, as in NumPy. "
            "Write x.T for a matrix, or every axis, as in x.transpose(1, 0, 2)"
        )
    return _view(tensor, lambda array: array.transpose(*axes))


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(each, LazyTensor | int | float) for each in operands):
        raise Refused("it computes with a list")
    _refuse_complex(*operands)
    if not (shapes := [each.shape for each in operands if isinstance(each, LazyTensor)]):
        return function(*operands)
    return _made(np.broadcast_shapes(*shapes), _WIDE, lambda: function(*map(_wide, operands)))


def _refuse_complex(*operands: Any) -> None:
    if any(isinstance(each, LazyTensor) and each.dtype.kind == "c" for each in operands):
        raise Refused("it computes with complex values. Take their parts with as_real(x) first")


def _wide(operand: Any) -> Any:
    return np.asarray(operand.read(), _WIDE) if isinstance(operand, LazyTensor) else operand


def _concat(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    shape = list(parts[0].shape)
    axis = range(len(shape))[axis]
    if len({(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"the parts of concat differ along another axis than {axis}")
    shape[axis] = sum(part.shape[axis] for part in parts)
    dtype = parts[0].dtype
    if any(part.dtype != dtype for part in parts):
        _refuse_complex(*parts)
        dtype = _WIDE

    def read() -> np.ndarray:
        whole, end = np.empty(shape, dtype), 0
        for part in parts:  # One at a time, since stacked experts are a model's largest tensors.
            whole[(slice(None),) * axis + (slice(end, end := end + part.shape[axis]),)] = part.read()
        return whole

    return _made(shape, dtype, read)


def _stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    return _concat([_view(part, lambda array: array[None]) for part in parts])


def _pad(tensor: LazyTensor, *widths: int) -> LazyTensor:
    """Zeros on both sides of the last axes."""
    around = (0,) * (len(tensor.shape) - len(widths)) + widths
    if min(around) < 0:
        raise ValueError("pad takes no negative width")
    shape = [size + 2 * width for size, width in zip(tensor.shape, around, strict=True)]
    return _made(shape, tensor.dtype, lambda: np.pad(tensor.read(), [(width, width) for width in around]))


def _sum(tensor: LazyTensor, *axes: int) -> LazyTensor:
    """Over these axes or all, which stay with a size of one."""
    _refuse_complex(tensor)
    every = range(len(tensor.shape))
    summed = tuple({every[axis] for axis in axes} or every)
    shape = [1 if axis in summed else tensor.shape[axis] for axis in every]
    return _made(shape, _WIDE, lambda: _wide(tensor).sum(summed, keepdims=True))


def _eye(rows: int, columns: int) -> LazyTensor:
    """The kernel of a grouped 1x1 convolution that changes nothing."""
    return _made((rows, columns), _WIDE, lambda: (np.arange(rows)[:, None] % columns == np.arange(columns)) * 1.0)


def _as_real(tensor: LazyTensor) -> LazyTensor:
    if tensor.dtype.kind != "c":
        raise ValueError("as_real takes a complex tensor")
    dtype = np.zeros((), tensor.dtype).real.dtype
    return _made((*tensor.shape, 2), dtype, lambda: np.array(tensor.read(), order="C")[..., None].view(dtype))


def _as_complex(tensor: LazyTensor) -> LazyTensor:
    if tensor.shape[-1:] != (2,) or not is_float(tensor.dtype):
        raise ValueError("as_complex takes floats with a last axis of two")
    dtype = np.dtype(np.complex128 if tensor.dtype == _WIDE else np.complex64)
    part = np.zeros((), dtype).real.dtype
    return _made(tensor.shape[:-1], dtype, lambda: np.array(tensor.read(), part, order="C").view(dtype)[..., 0])


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "concat": _concat,
    "stack": _stack,
    "pad": _pad,
    "sum": _sum,
    "sqrt": lambda operand: _computed(np.sqrt, operand),
    "norm": lambda tensor, *axes: _computed(np.sqrt, _sum(_computed(np.square, tensor), *axes)),
    "eye": _eye,
    "as_real": _as_real,
    "as_complex": _as_complex,
}
