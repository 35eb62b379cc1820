"""Tell a listener of the layers, calls and readouts of one thread."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType, FunctionType
from typing import Any, cast

import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from onnxdiff.converter import Listener, LoopRecorder, Operation, ReadInto, select
from onnxdiff_torch import distributed
from onnxdiff_torch.arguments import Binding, bind
from onnxdiff_torch.functions import describe, initialised
from onnxdiff_torch.names import calling_layer, layer_name, public_name, short_name
from onnxdiff_torch.training import statistics

# A query that is missing here is no call either, since it gives no tensor. The list only saves time.
_QUERIES = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point is_complex
    untyped_storage storage get_device requires_grad_ retain_grad register_hook backward __len__ __hash__
    __repr__ __array_wrap__ __deepcopy__ __reduce_ex__ __dlpack_device__ _set_grad_enabled""".split()  # noqa: SIM905
)
_COMPUTED_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_READS: dict[str, ReadInto] = {
    "data_ptr": "address",
    **dict.fromkeys(("numpy", "tolist", "__array__", "__dlpack__"), "array"),
    **dict.fromkeys(("item", "__bool__", "__int__", "__float__", "__complex__", "__index__"), "number"),
    **dict.fromkeys(("is_nonzero", "equal", "allclose", "__contains__"), "number"),
}
_OFTEN_IDLE = frozenset(
    "contiguous to type type_as float double half bfloat16 long int bool cpu cuda as_tensor".split()  # noqa: SIM905
)
_COMPOSITES = frozenset({"multi_head_attention_forward"})
_GRAD = "torch.autograd.grad"
_FAST_PATH = (
    "Under torch.no_grad() in eval mode, torch can run {} through a fused fast path. The ordinary path was judged and "
    "the fast path was not. With a padding mask the two can differ at the padded positions."
)

_thread = threading.local()
_lock = threading.Lock()
_holders = 0
_call_layer = torch.nn.Module._call_impl
_apply_function = vars(Function)["apply"]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patched())
        stack.callback(setattr, _thread, "listener", getattr(_thread, "listener", None))
        _thread.listener = listener
        stack.enter_context(_Mode())
        yield


@contextmanager
def patched() -> Iterator[None]:
    """Layers and custom functions pass no mode. The patches are shared, as two threads may be listening."""
    global _holders
    with _lock:
        if _holders == 0:
            _set_patches(True)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _set_patches(False)


@contextmanager
def unpatched() -> Iterator[None]:
    """For a compiler, which would trace the patches too, and for a model that they may have broken."""
    _set_patches(False)
    try:
        yield
    finally:
        with _lock:
            _set_patches(_holders > 0)


def _set_patches(on: bool) -> None:
    torch.nn.Module._call_impl = _tell_layer if on else _call_layer  # type: ignore[method-assign, assignment]
    Function.apply = classmethod(_tell_function) if on else _apply_function  # type: ignore[method-assign, assignment]


def _attentive() -> Listener | None:
    """Tensors inside `vmap` and its kin have no values of their own, so such a transform counts as hidden code."""
    listener: Listener | None = getattr(_thread, "listener", None)
    return None if listener is None or listener.busy or torch._C._are_functorch_transforms_active() else listener


def _in_loop(listener: Listener) -> LoopRecorder | None:
    return cast(LoopRecorder, listener) if getattr(listener, "in_loop", False) else None


def loop_recorder() -> LoopRecorder | None:
    """This thread's listener, if it records the user's loop and is not busy."""
    return _in_loop(listener) if (listener := _attentive()) else None


def _tell_layer(layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    proceed = partial(_call_layer, layer, *args, **kwargs)
    if (listener := _attentive()) is None:
        return proceed()
    encoder = layer.layers[0] if isinstance(layer, torch.nn.TransformerEncoder) and layer.layers else layer
    if isinstance(encoder, torch.nn.TransformerEncoderLayer) and not encoder.training and encoder.self_attn.batch_first:
        listener.remark(_FAST_PATH.format("TransformerEncoder and its layers"))
    return listener.module(layer, args, kwargs, proceed)


def _tell_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = _apply_function.__get__(None, cls)
    if (listener := _attentive()) is None:
        return apply(*args, **kwargs)
    if loop := _in_loop(listener):
        result = apply(*args, **kwargs)
        loop.returned(f"{cls.__name__}.apply", select(result, torch.is_tensor))
        return result
    if cls.__module__ == "torch.utils.checkpoint":
        # Checkpointing only saves memory, and would hide whole blocks with their parameters.
        function, _, *inputs = args
        return function(*inputs)
    names = list(inspect.signature(cls.forward).parameters)[cls.setup_context is Function.setup_context :]
    positional = tuple(names[index] if index < len(names) else f"arg{index}" for index in range(len(args)))
    binding = Binding(positional, {key: key for key in kwargs})
    operation, operands = describe(apply, "apply", f"{cls.__name__}.apply", binding, args, kwargs, exportable=False)
    return listener.call(operation, operands, partial(apply, *args, **kwargs))


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        proceed = partial(func, *args, **kwargs)
        if (listener := _attentive()) is None:
            return proceed()
        name = short_name(func)
        is_attribute = getattr(func, "__name__", None) in ("__get__", "__set__")
        if name in _QUERIES or (is_attribute and name not in _COMPUTED_ATTRIBUTES):
            return proceed()
        if name in _READS:
            return _read(listener, [each for each in args if isinstance(each, torch.Tensor)], _READS[name], proceed)
        if (loop := _in_loop(listener)) and distributed.is_exchange(func, name):
            return distributed.exchange(loop, func, name, args, kwargs)
        if loop and select((args, kwargs), distributed.is_dtensor):
            with distributed.LocalCalls(partial(_tell_local, loop)):
                result = proceed()
            loop.returned("DTensor", select(result, distributed.is_dtensor))
            return result
        if name in _COMPOSITES:
            with self:
                return _opened(func)(*args, **kwargs)
        if listener.only is not None and _user_name(func, calling_layer(sys._getframe(1))) not in listener.only:
            return initialised(name, proceed())
        if name in _OFTEN_IDLE and args and isinstance(args[0], torch.Tensor) and proceed() is args[0]:
            return args[0]
        operation, operands = _operation(func, name, args, kwargs, sys._getframe(1))
        return listener.call(operation, operands, lambda: _distinct(initialised(name, proceed()), operation, operands))


def _tell_local(loop: LoopRecorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if distributed.is_exchange(function, name := short_name(function)):
        return distributed.exchange(loop, function, name, args, kwargs)
    described = function, name, args, kwargs
    if function is torch.ops.aten.lift_fresh.default and not args[0].ndim:  # C++ made it of a Python number.
        described = torch.full, "full", ((), args[0].item()), {"dtype": args[0].dtype}
    operation, operands = _operation(*described, sys._getframe())
    return loop.call(operation, operands, partial(function, *args, **kwargs))


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of a Python function that runs its body, where the original hands itself to the mode as one call."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    opened = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


def _read(listener: Listener, tensors: list[Any], into: ReadInto, proceed: Callable[[], Any]) -> Any:
    for tensor in tensors[1:]:
        listener.read(tensor, into, lambda: True)
    return listener.read(tensors[0], into, proceed) if tensors else proceed()


def _operation(
    function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType
) -> tuple[Operation, list[torch.Tensor]]:
    public = public_name(function)
    binding = bind(function, "__operator__" if public.endswith("pow__") else name, args, kwargs)
    if name == "data" and len(args) == 2:
        name = "data_"  # Assigning to `.data` writes in place.
    exportable = public != _GRAD and name != "data_"
    operation, operands = describe(function, name, public, binding, args, kwargs, exportable=exportable)
    if public == _GRAD:
        return replace(operation, differentiates=True), operands
    operation = replace(operation, statistics=statistics(name, operation))
    layer = calling_layer(caller)
    if (named := _user_name(function, layer)) == public:
        return operation, operands
    roles = operation.roles
    if isinstance(layer, torch.nn.RNNBase):
        weights = {f"params.{index}": each for index, each in enumerate(layer._flat_weights_names)}
        roles = tuple(weights.get(role, role) for role in roles)
    return replace(operation, name=named, roles=roles), operands


def _user_name(function: Callable[..., Any], layer: torch.nn.Module | None) -> str:
    public = public_name(function)
    return public if layer is None else layer_name(layer, public) or public


def _distinct(result: Any, operation: Operation, operands: Sequence[torch.Tensor]) -> Any:
    """A view in place of an operand that is handed back, so that `x + dropout(x)` has two different operands."""
    if not operation.writes and any(result is operand for operand in operands) and result.layout == torch.strided:
        return torch.ops.aten.alias(result)
    return result
