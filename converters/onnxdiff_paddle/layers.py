"""A call of a built-in leaf layer, as an `Operation` that holds the layer's settings and none of its tensors."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from types import FunctionType
from typing import Any

import paddle
from paddle import nn
from paddle.nn.layer.rnn import RNNBase

from onnxdiff.converter import Arguments, Operation
from onnxdiff_paddle.arguments import Indescribable, fingerprint, take_apart, to_json
from onnxdiff_paddle.autocast import Modes
from onnxdiff_paddle.listener import listened_to_by
from onnxdiff_paddle.names import is_builtin_leaf
from onnxdiff_paddle.state import random_state, set_random_state
from onnxdiff_paddle.tensors import dtype_name
from onnxdiff_paddle.training import statistics

# Attributes that say how the layer was built or named, not what it computes.
_INERT = re.compile(r"_?(.*_attr|(.*_)?name|device|helper|flat_weight|all_weights|dropout_state)")

# Constructor arguments that a layer does not keep under their own name.
_READERS: dict[str, Callable[[Any], Any]] = {
    "kernel_size": lambda layer: layer.ksize,
    "divisor_override": lambda layer: layer.divisor,
    "direction": lambda layer: "bidirect" if layer.num_directions == 2 else "forward",
    "in_features": lambda layer: layer.weight.shape[0],
    "out_features": lambda layer: layer.weight.shape[1],
    "num_channels": lambda layer: layer._mean.shape[0],
}


@dataclass(frozen=True)
class _Blueprint:
    """What it takes to make a layer that computes like the recorded one, around other tensors."""

    kind: type
    attributes: Mapping[str, Any]
    constructor: Mapping[str, Any]
    tensor_names: tuple[str, ...]

    def changed(self, overrides: Arguments) -> "_Blueprint":
        """A constructor derives attributes from its arguments, so it is asked which ones the overrides move."""
        changes = {name: value for name, value in overrides.items() if name in self.constructor}
        attributes = dict(self.attributes)
        if changes:
            before, after = self._constructed(self.constructor), self._constructed({**self.constructor, **changes})
            attributes |= {name: value for name, value in after.items() if (name, value) not in before.items()}
        if "training" in overrides:
            attributes["training"] = overrides["training"]
        return replace(self, attributes=attributes)

    def _constructed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        state = random_state()
        try:
            with paddle.utils.unique_name.guard():
                return _settings(self.kind(**arguments), self.kind)
        finally:
            set_random_state(state)

    def build(self, tensors: Sequence[Any]) -> nn.Layer:
        layer: Any = object.__new__(self.kind)
        with paddle.utils.unique_name.guard():
            nn.Layer.__init__(layer)
        inert = {name: None for name in _mentioned(self.kind) if _INERT.fullmatch(name) and name not in vars(layer)}
        vars(layer).update({**inert, **self.attributes, **dict(zip(self.tensor_names, tensors, strict=True))})
        if isinstance(layer, RNNBase):
            _wire_recurrent(layer, self.tensor_names)
        return layer


def describe_layer(
    layer: nn.Layer, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Operation, list[paddle.Tensor]] | None:
    """None for a layer that is more than its built-in class and settings. Its inner calls are recorded instead."""
    kind = next((base for base in type(layer).__mro__ if is_builtin_leaf(base)), None)
    if kind is None or not _is_plain(layer, kind):
        return None
    template, inputs = take_apart(forward, args, kwargs, skip=1)
    tensors = _tensors(layer, kind)
    settings = _settings(layer, kind)
    blueprint = _Blueprint(kind, settings, _constructor_arguments(layer, kind, settings), tuple(tensors))
    name, modes = f"{kind.__module__.partition('.layer')[0]}.{kind.__name__}", Modes.now()
    try:
        key = f"{name}{fingerprint([blueprint.attributes, blueprint.tensor_names])}{template.key()}{modes.amp}"
    except Indescribable:
        return None
    mode = {"training": layer.training} if "training" in blueprint.attributes else {}
    arguments = {**template.arguments(), **to_json(dict(blueprint.constructor)), **mode}
    input_count, is_cell = len(inputs), isinstance(layer, nn.RNNCellBase)
    variants: dict[str, _Blueprint] = {}  # Making one constructs the layer, with all its weights.

    def run(operands: Sequence[Any], overrides: Arguments) -> Any:
        changes = {name: value for name, value in overrides.items() if (name, value) not in arguments.items()}
        of_call = {name: value for name, value in changes.items() if name not in (*blueprint.constructor, *mode)}
        args, kwargs = template.fill(operands, of_call)
        with listened_to_by(None), modes.applied(), _zero_states_like(operands[0]) if is_cell else nullcontext():
            if (spelt := repr(changes)) not in variants:
                variants[spelt] = blueprint.changed(changes)
            return forward(variants[spelt].build(operands[input_count:]), *args, **kwargs)

    roles = ("input", *template.roles[1:])[:input_count] + blueprint.tensor_names
    operation = Operation(
        name, roles, arguments, run, key, statistics=statistics(name, roles, {"training": layer.training, **arguments})
    )
    return operation, [*inputs, *tensors.values()]


@contextmanager
def _zero_states_like(operand: Any) -> Iterator[None]:
    """A cell makes its first state in the default dtype, which fails on a replay in float64."""
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype_name(operand.dtype).lower())
    try:
        yield
    finally:
        paddle.set_default_dtype(before)


@cache
def _mentioned(kind: type) -> frozenset[str]:
    """The attribute names in the built-in class's own code. Hooks and subclasses add others that it never reads."""
    members = [member for base in kind.__mro__ if is_builtin_leaf(base) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    functions += [f for member in members if isinstance(member, property) for f in (member.fget, member.fset) if f]
    return frozenset(name for function in functions for name in function.__code__.co_names)


def _is_plain(layer: nn.Layer, kind: type) -> bool:
    own = {name for base in type(layer).__mro__ if base not in kind.__mro__ for name in vars(base)}
    if (own - {"__init__", "forward", "extra_repr"}) & _mentioned(kind):
        return False
    if isinstance(layer, RNNBase):
        return bool(layer.could_use_cudnn)  # Otherwise it steps through its cells.
    return not _mentioned(kind) & layer._sub_layers.keys()


def _tensors(layer: nn.Layer, kind: type) -> dict[str, paddle.Tensor]:
    held = {**layer._parameters, **layer._buffers, **vars(layer)}
    if isinstance(layer, RNNBase):
        # The kernel reads `_all_weights`, whatever has been assigned to the named attributes since.
        names = _kernel_order(_recurrent_names(layer))
        by_name = dict(zip(names, layer._all_weights, strict=True))
        return {name: by_name[name] for name in _recurrent_names(layer)}
    return {
        name: value for name, value in held.items() if isinstance(value, paddle.Tensor) and name in _mentioned(kind)
    }


def _settings(layer: nn.Layer, kind: type) -> dict[str, Any]:
    held = {**layer._parameters, **layer._buffers, **vars(layer)}
    return {
        name: value.copy() if isinstance(value, list) else value
        for name, value in held.items()
        if name in _setting_names(kind) and not isinstance(value, paddle.Tensor)
    }


@cache
def _setting_names(kind: type) -> frozenset[str]:
    names = _mentioned(kind) - {"_parameters", "_buffers", "_sub_layers"}
    return frozenset(name for name in names if not _INERT.fullmatch(name))


def _constructor_arguments(layer: nn.Layer, kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name in _constructor_names(kind):
        stored = [attribute for attribute in (f"_{name}", name, f"{name}s") if attribute in settings]
        if stored:
            arguments[name] = settings[stored[0]]
        elif name in _READERS:
            arguments[name] = _READERS[name](layer)
    return arguments


@cache
def _constructor_names(kind: type) -> list[str]:
    names = inspect.signature(kind).parameters
    return [name for name in names if not _INERT.fullmatch(name) and name not in ("dtype", "bias", "weight", "_weight")]


def _recurrent_names(layer: RNNBase) -> list[str]:
    return [
        f"{part}_l{level}{suffix}"
        for level in range(layer.num_layers)
        for suffix in ("", "_reverse")[: layer.num_directions]
        for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    ]


def _kernel_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: name.startswith("bias"))


def _wire_recurrent(layer: RNNBase, names: Sequence[str]) -> None:
    weights = [vars(layer)[name] for name in _kernel_order(names)]
    state = layer.create_variable(dtype="uint8") if paddle.in_dynamic_mode() else paddle.full([1], 0, "uint8")
    vars(layer).update(_all_weights=weights, _dropout_state=state)
    # The kernel keeps what its gradient needs only in train mode, which computes the same if nothing is dropped.
    if not layer.training and paddle.in_dynamic_mode() and not all(weight.stop_gradient for weight in weights):
        vars(layer).update(training=True, dropout=0.0)
