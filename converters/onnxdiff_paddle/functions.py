"""A call of a function, a tensor method or an operator, as an `Operation`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from onnxdiff.converter import Arguments, Operation
from onnxdiff_paddle.arguments import Indescribable, take_apart
from onnxdiff_paddle.autocast import Modes
from onnxdiff_paddle.listener import listened_to_by, unheard
from onnxdiff_paddle.static import static_spelling, writes_in_place
from onnxdiff_paddle.tensors import is_tensor
from onnxdiff_paddle.training import statistics

_FROM_DATA = frozenset({"to_tensor", "as_tensor", "asarray", "from_numpy", "tensor", "assign"})
_UNINITIALISED = frozenset({"empty", "empty_like", "new_empty"})


@unheard
def _detach(operands: Sequence[Any], overrides: Arguments) -> Any:
    return operands[0].detach() if paddle.in_dynamic_mode() else operands[0]


STOP_GRADIENT = Operation("paddle.Tensor.stop_gradient", ("x",), {}, _detach, key="paddle.Tensor.stop_gradient")


def describe_function(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, exportable: bool
) -> tuple[Operation, list[paddle.Tensor]] | None:
    """None for an initialiser that fills a new parameter, which has no values yet."""
    template, operands = take_apart(_signature_of(name, function), args, kwargs)
    if not all(map(is_tensor, operands)):
        return None
    modes = Modes.now()
    try:
        key = f"{name}{template.key()}{paddle.get_default_dtype()}{modes.amp}" if exportable else None
    except Indescribable:
        key = None
    writes = (0,) if operands and writes_in_place(name) else ()

    def run(operands: Sequence[Any], overrides: Arguments) -> Any:
        with listened_to_by(None), modes.applied():
            if writes and paddle.in_dynamic_mode():
                # Paddle refuses to write to a leaf that takes gradients, and on replay every operand is a leaf.
                target = operands[0] if operands[0].stop_gradient else operands[0].clone()
                args, kwargs = template.fill([target, *operands[1:]], overrides)
                function(*args, **kwargs)
                return target
            args, kwargs = template.fill(operands, overrides)
            if paddle.in_dynamic_mode():
                return initialised(name, function(*args, **kwargs))
            kwargs.pop("out", None)  # A static value is never written to.
            return initialised(name, static_spelling(name, function)(*args, **kwargs))

    arguments = template.arguments()
    operation = Operation(
        name,
        template.roles,
        arguments,
        run,
        key=None if name == "paddle.grad" else key,
        writes=writes,
        imports=name.rpartition(".")[2] in _FROM_DATA and not operands,
        statistics=statistics(name, template.roles, arguments),
        differentiates=name == "paddle.grad",
        spell=template.fill,
    )
    return operation, operands


def initialised(name: str, result: Any) -> Any:
    """Zeros in place of whatever was in memory, which would differ between runs and between the two sides."""
    if name.rpartition(".")[2] not in _UNINITIALISED:
        return result
    if not paddle.in_dynamic_mode():
        return paddle.zeros(result.shape, result.dtype)
    result.detach().zero_()
    return result


def _signature_of(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that has the call's parameters. Compiled functions do not show theirs."""
    namespace, _, short = name.rpartition(".")
    if short in ("__getitem__", "__setitem__"):
        return _indexing
    if short.startswith("__"):
        return _operator
    if hasattr(function, "__code__"):
        return function
    if namespace == "paddle.Tensor":
        return _method
    return getattr(paddle, short) if namespace == "paddle" else function


def _operator(x: Any, other: Any) -> None: ...


def _indexing(x: Any, index: Any, value: Any) -> None: ...


def _method(x: Any) -> None: ...
