"""Hooks that tell the thread's listener what Paddle runs. With no listener they only pass the call on."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.recompute.recompute import recompute

from onnxdiff.converter import Listener, ReadInto, select
from onnxdiff_paddle import names
from onnxdiff_paddle.functions import STOP_GRADIENT, describe_function, initialised
from onnxdiff_paddle.layers import describe_layer
from onnxdiff_paddle.listener import current_listener, listened_to_by, loop_recorder, unheard
from onnxdiff_paddle.patches import Patch, applied, diversion, replacement
from onnxdiff_paddle.tensors import is_tensor

Function = Callable[..., Any]
_RECOMPUTE_OPTIONS = ("preserve_rng_state", "use_reentrant", "offload_indices")


class Hooks:
    """Installs the hooks for the first holder, and takes them out after the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._installed = ExitStack()
        self._patches: list[Patch] = []
        self._made_from: list[object] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._install()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._installed.close()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a compiler, which would translate the hooks too, and for a model that they may have broken."""
        with self._lock:
            self._installed.close()
        try:
            yield
        finally:
            with self._lock:
                if self._holders:
                    self._install()

    def _install(self) -> None:
        """Making the hooks takes far longer than putting them in, so they are kept while Paddle stays as it was."""
        now = _contents(self._patches)
        if len(now) != len(self._made_from) or not all(map(operator.is_, now, self._made_from)):
            self._patches = list(_patches())
            self._made_from = _contents(self._patches)
        self._installed.enter_context(applied(self._patches))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """A `to_static` function would run as one compiled program, so its Python code runs in its stead."""
    with static_enabled(False), listened_to_by(listener):
        yield


@contextmanager
def static_enabled(enabled: bool) -> Iterator[None]:
    before = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(enabled)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(before)


def _patches() -> Iterator[Patch]:
    tensor = paddle.Tensor
    for name in names.tensor_methods():
        yield replacement(tensor, name, _call_hook(f"paddle.Tensor.{name}", vars(tensor)[name]))
    for name in names.COMPUTING_PROPERTIES:
        if (descriptor := vars(tensor).get(name)) is not None:
            getter = _call_hook(f"paddle.Tensor.{name}", _getter(descriptor))
            yield replacement(tensor, name, property(getter, _setter(name, descriptor)))
    flag = vars(tensor)["stop_gradient"]
    yield replacement(tensor, "stop_gradient", property(flag.__get__, _stop_gradient_hook(flag.__set__)))
    for methods, make_hook in (
        (names.ARRAY_READS, partial(_read_hook, "array")),
        (names.NUMBER_READS, partial(_read_hook, "number")),
        (names.ADDRESS_READS, partial(_read_hook, "address")),
        (names.UNRECORDED_METHODS, unheard),
    ):
        for name in vars(tensor).keys() & set(methods):
            yield replacement(tensor, name, make_hook(vars(tensor)[name]))
    for function, name in names.public_functions().items():
        yield from diversion(function, partial(_call_hook, name))
    for module, attribute, name in names.kernels():
        yield replacement(module, attribute, _call_hook(name, vars(module)[attribute]))
    for forward in names.leaf_forwards():
        yield from diversion(forward, _leaf_hook)
    yield from diversion(paddle.nn.Layer.__call__, _module_hook)
    yield from diversion(recompute, _recompute_hook)
    yield replacement(paddle.autograd.PyLayer, "apply", classmethod(_apply_py_layer))


def _contents(patches: Sequence[Patch]) -> list[object]:
    """All that the patches were made from. It changes when someone patches Paddle, or imports more of it."""
    found: list[object] = []
    for namespace in names.namespaces():
        found += vars(namespace).values()
    for function in (patch.owner for patch in patches if patch.name == "__code__"):
        found += function.__code__, function.__defaults__, function.__kwdefaults__
    return found


def _getter(descriptor: Any) -> Function:
    return lambda x: descriptor.__get__(x)


def _setter(name: str, descriptor: Any) -> Function:
    """Assigning to `.data` writes in place."""
    if name != "data":
        return descriptor.__set__
    return _call_hook("paddle.Tensor.data_", lambda x, value: descriptor.__set__(x, value))


def _call_hook(name: str, function: Function, *, exportable: bool = True) -> Function:
    @functools.wraps(function)
    def hook(*args: Any, **kwargs: Any) -> Any:
        listener = current_listener()
        if listener is None:
            return function(*args, **kwargs)
        if name.endswith("__"):
            args = _with_arrays_as_tensors(args, args[0])
        with listened_to_by(None):
            if listener.only is not None and name not in listener.only:
                return initialised(name, function(*args, **kwargs))
            described = describe_function(name, function, args, kwargs, exportable=exportable)
            if described is None:
                return function(*args, **kwargs)
        operation, operands = described
        results = []

        def proceed() -> Any:
            results.append(initialised(name, function(*args, **kwargs)))
            # A write gives its target, also one that returns nothing, since a replay may have to write to a copy.
            return operands[0] if operation.writes else results[0]

        given = listener.call(operation, operands, proceed)
        return results[0] if results else given

    return hook


def _with_arrays_as_tensors(value: Any, neighbour: paddle.Tensor) -> Any:
    """An operator does this itself. Done first, it shows the listener that data came in from NumPy."""
    if type(value) is tuple:
        return tuple(_with_arrays_as_tensors(item, neighbour) for item in value)
    return paddle.to_tensor(value, place=neighbour.place) if isinstance(value, np.ndarray) and value.ndim else value


def _stop_gradient_hook(set_flag: Function) -> Function:
    """Setting the flag of a computed tensor cuts its gradient as `detach` does, so it is a call too."""

    def hook(tensor: paddle.Tensor, stop: bool) -> None:
        listener = current_listener()
        if listener is None or not stop or tensor.stop_gradient or tensor.is_leaf:
            set_flag(tensor, stop)
        else:
            listener.call(STOP_GRADIENT, [tensor], lambda: set_flag(tensor, stop) or tensor)

    return hook


def _leaf_hook(forward: Function) -> Function:
    def hook(layer: paddle.nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        listener = current_listener()
        if listener is not None:
            with listened_to_by(None):
                described = describe_layer(layer, forward, args, kwargs)
            if described is not None:
                return listener.call(*described, lambda: forward(layer, *args, **kwargs))
        return forward(layer, *args, **kwargs)

    return hook


def _module_hook(call: Function) -> Function:
    def hook(layer: paddle.nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        listener = current_listener()
        if listener is None:
            return call(layer, *args, **kwargs)
        return listener.module(layer, args, kwargs, lambda: call(layer, *args, **kwargs))

    return hook


def _recompute_hook(original: Function) -> Function:
    """Recomputing only saves memory, and would hide whole blocks with their parameters."""

    def hook(function: Function, *args: Any, **kwargs: Any) -> Any:
        if current_listener() is None:
            return original(function, *args, **kwargs)
        return function(*args, **{name: value for name, value in kwargs.items() if name not in _RECOMPUTE_OPTIONS})

    return hook


def _read_hook(into: ReadInto, method: Function) -> Function:
    @functools.wraps(method)
    def hook(tensor: paddle.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        listener = current_listener()
        if listener is None:
            return method(tensor, *args, **kwargs)
        return listener.read(tensor, into, lambda: method(tensor, *args, **kwargs))

    return hook


def _apply_py_layer(py_layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = super(paddle.autograd.PyLayer, py_layer).apply
    if loop := loop_recorder():
        result = apply(*args, **kwargs)
        loop.returned(f"{py_layer.__name__}.apply", select(result, is_tensor))
        return result

    def run(*args: Any, **kwargs: Any) -> Any:
        return apply(*args, **kwargs)

    # `apply` takes the arguments of `forward`, less the context.
    forward = inspect.signature(py_layer.forward)
    run.__signature__ = forward.replace(parameters=list(forward.parameters.values())[1:])  # type: ignore[attr-defined]
    return _call_hook(f"{py_layer.__name__}.apply", run, exportable=False)(*args, **kwargs)
