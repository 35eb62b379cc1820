"""A call of a function, a tensor method or an operator, as an `Operation`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle

from onnxdiff.capture.converter import Operation
from onnxdiff.capture.records import Arguments
from onnxdiff.errors import NotEvaluable
from onnxdiff_paddle._arguments import Indescribable, take_apart
from onnxdiff_paddle._ear import heard_by
from onnxdiff_paddle._static import static_spelling

_FROM_DATA = frozenset({"to_tensor", "as_tensor", "asarray", "from_numpy", "tensor", "assign"})


def _operator(x: Any, other: Any) -> None:
    """The signature of every binary operator. Most of them are compiled and have none."""


def _indexing(x: Any, index: Any, value: Any) -> None: ...


def _unary(x: Any) -> None: ...


def describe_function(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, exportable: bool
) -> tuple[Operation, list[paddle.Tensor]] | None:
    """None for what is no call: an initialiser filling a new parameter, or data coming in from NumPy."""
    template, operands = take_apart(_signature_of(name, function), args, kwargs)
    if not all(operand._is_initialized() or 0 in operand.shape for operand in operands):
        return None
    if name.rpartition(".")[2] in _FROM_DATA and not operands and isinstance([*args, *kwargs.values()][0], np.ndarray):
        return None
    try:
        key = f"{name}{template.key()}{paddle.get_default_dtype()}" if exportable else None
    except Indescribable:
        key = None
    recorded_mode = gradient_mode()

    def run(operands: Sequence[Any], overrides: Arguments) -> Any:
        if name == "paddle.grad":
            raise NotEvaluable("paddle.grad needs the calls that led to its operands")
        args, kwargs = template.fill(operands, overrides)
        with heard_by(None), recorded_mode():
            return (function if paddle.in_dynamic_mode() else static_spelling(name, function))(*args, **kwargs)

    return Operation(name, template.roles, template.arguments(), run, None if name == "paddle.grad" else key), operands


def gradient_mode() -> Callable[[], AbstractContextManager[Any]]:
    """A call that the model made under `no_grad` passes no gradient on replay either."""
    return nullcontext if paddle.is_grad_enabled() else paddle.no_grad


def _signature_of(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name.endswith("etitem__"):
        return _indexing
    if name.endswith("__"):
        return _operator
    return _unary if name.startswith("paddle.Tensor.") and not hasattr(function, "__code__") else function
