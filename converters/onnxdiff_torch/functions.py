"""Separate a torch call from its tensors, so that it can be described, run again and exported."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxdiff.converter import Arguments, Operation, leaves, map_leaves, select
from onnxdiff_torch.arguments import Binding
from onnxdiff_torch.autocast import State, autocast_state, autocasting
from onnxdiff_torch.tensors import dtype_name

exporting: ContextVar[bool] = ContextVar("exporting", default=False)
"""While set, operations run on the CPU and leave the gradient mode and autocast alone."""

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)
_NO_BEARING_ON_VALUES = frozenset(
    {"device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad", "out", "_stacklevel"}
)
_PLAIN = (bool, int, float, complex, str, type(None), type(...), np.generic)
_PRINTABLE = (*_PLAIN, range, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Operand:
    def __init__(self, position: int) -> None:
        self.position = position

    def __repr__(self) -> str:
        return f"operand{self.position}"


@dataclass(frozen=True)
class _Slice:
    """A slice as a container, since its bounds can be tensors."""

    start: Any
    stop: Any
    step: Any


class _Generator:
    """A generator as it was when the call was made."""

    def __init__(self, generator: torch.Generator) -> None:
        self.saved = generator.clone_state()


@dataclass(frozen=True)
class _Template:
    function: Callable[..., Any]
    name: str
    binding: Binding
    given: Mapping[str, Any]
    """The arguments that the caller passed, by name, with `_Operand` for each tensor."""
    gradients: bool
    autocast: State
    writes: tuple[int, ...]

    def __call__(self, operands: Sequence[torch.Tensor], overrides: Arguments) -> Any:
        if exporting.get() and self.name in ("cuda", "data"):
            return operands[0].detach()
        args, kwargs = self.spell(operands, overrides)
        with self._as_recorded(operands):
            return initialised(self.name, self.function(*args, **kwargs))

    def spell(self, operands: Sequence[Any], overrides: Arguments) -> tuple[list[Any], dict[str, Any]]:
        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Operand):
                return operands[leaf.position]
            if isinstance(leaf, _Generator):
                return leaf.saved.clone_state()
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        values = {name: _with_slices(map_leaves(value, filled)) for name, value in self.given.items()}
        values |= {name: _from_json(name, value) for name, value in overrides.items()}
        if self.name in _RECURRENT:
            _check_recurrent(self.given, values)
        if exporting.get():
            values = {name: _on_cpu(name, value) for name, value in values.items()}
        elif self.name in _RECURRENT and values.get("train") is False and any(x.requires_grad for x in operands):
            # cuDNN has a backward pass only in train mode, which computes the same if nothing is dropped.
            values |= {"train": True, "dropout": 0.0}
        args = [values.pop(name) for name in self.binding.positional]
        if self.binding.gathered:
            args.extend(args.pop())
        keywords = {name: key for key, name in self.binding.keywords.items()}
        return args, {keywords.get(name, name): value for name, value in values.items()}

    @contextmanager
    def _as_recorded(self, operands: Sequence[torch.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            if not exporting.get():
                # A replay's operands are leaves, and autograd refuses to write to a leaf.
                writes_leaf = any(operands[each].is_leaf and operands[each].requires_grad for each in self.writes)
                stack.enter_context(torch.set_grad_enabled(self.gradients and not writes_leaf))
                stack.enter_context(autocasting(self.autocast))
            yield


def _check_recurrent(recorded: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Only the layers check their sizes. The kernel writes past the end of a state or a weight that does not fit."""
    if any(values.get(name) != recorded.get(name) for name in ("has_biases", "num_layers", "bidirectional")):
        raise ValueError("these arguments need other weights")
    if "batch_first" in values and (weights := values.get("params")):
        x, states = values["input"], select(values["hx"], torch.is_tensor)
        if x.shape[-1] != weights[0].shape[1] or any(h.shape[1] != x.shape[not values["batch_first"]] for h in states):
            raise ValueError("the input does not fit the state or the weights")


def describe(
    function: Callable[..., Any],
    name: str,
    public: str,
    binding: Binding,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    exportable: bool = True,
) -> tuple[Operation, list[torch.Tensor]]:
    """The operation and its operands, which stand in the order of the arguments."""
    last = len(binding.positional) - 1
    values = [*args[:last], tuple(args[last:])] if binding.gathered else args
    passed = dict(zip(binding.positional, values, strict=True))
    by_keyword = {binding.keywords[key]: value for key, value in kwargs.items()}
    passed |= {key: by_keyword[key] for key in [*binding.defaults, *by_keyword] if key in by_keyword}
    operands: list[torch.Tensor] = []

    def hollow(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = leaf.copy() if name in _FROM_DATA or not exportable else torch.from_numpy(leaf.copy())
        if isinstance(leaf, torch.Tensor):
            operands.append(leaf)
            return _Operand(len(operands) - 1)
        if isinstance(leaf, slice):
            return map_leaves(_Slice(leaf.start, leaf.stop, leaf.step), hollow)
        return _Generator(leaf) if isinstance(leaf, torch.Generator) else leaf

    given = {key: map_leaves(value, hollow) for key, value in passed.items()}
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS
    target = next(iter(given.values())) if given and (in_place or given.get("inplace") is True) else given.get("out")
    writes = tuple(each.position for each in select(target, _is_operand))
    autocast = autocast_state()
    template = _Template(function, name, binding, given, torch.is_grad_enabled(), autocast, writes)
    parts = list(leaves(given))
    printable = all(isinstance(leaf, (*_PRINTABLE, _Operand)) for _, leaf in parts)
    operation = Operation(
        name=public,
        roles=tuple(path for path, leaf in parts if _is_operand(leaf)),
        arguments={
            key: _to_json(value)
            for key, value in ({**binding.defaults, **given}).items()
            if key not in _NO_BEARING_ON_VALUES and not _only_operands(value)
        },
        run=template,
        key=repr((public, name, given, autocast, torch.get_default_dtype())) if exportable and printable else None,
        writes=writes,
        imports=name in _FROM_DATA and not _is_operand(given.get("data")),
        random=any(isinstance(value, _Generator) for value in given.values()),
        spell=None if name in _RECURRENT else template.spell,
    )
    return operation, operands


def ran_under_autocast(operation: Operation) -> bool:
    return isinstance(operation.run, _Template) and bool(operation.run.autocast)


def initialised(name: str, result: Any) -> Any:
    """Zeros in place of whatever was in memory, which would differ between runs and between the two sides."""
    if name not in _UNINITIALISED:
        return result
    if exporting.get():
        return torch.zeros(result.shape, dtype=result.dtype)
    result.data.zero_()
    return result


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, _Operand)


def _only_operands(value: Any) -> bool:
    if _is_operand(value) or isinstance(value, _PLAIN):
        return _is_operand(value)
    found = [leaf for _, leaf in leaves(value)]
    return bool(found) and all(map(_is_operand, found))


def _with_slices(value: Any) -> Any:
    if isinstance(value, _Slice):
        return slice(value.start, value.stop, value.step)
    return type(value)(map(_with_slices, value)) if type(value) in (tuple, list) else value


def _on_cpu(name: str, value: Any) -> Any:
    return "cpu" if isinstance(value, torch.device) or (name == "device" and value is not None) else value


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return _to_json(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_to_json(each) for each in value]
    if isinstance(value, _Slice):
        bounds = ("" if each is None else str(_to_json(each)) for each in (value.start, value.stop, value.step))
        return ":".join(bounds).removesuffix(":")
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {list(value.shape)}"
    if value is ...:
        return "..."
    if isinstance(value, _Operand):
        return "tensor"
    return str(value) if isinstance(value, _PRINTABLE) else type(value).__name__.lstrip("_")


def _from_json(name: str, value: Any) -> Any:
    return getattr(torch, value) if name == "dtype" and isinstance(value, str) else value
