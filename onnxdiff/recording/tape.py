"""The values and calls of a run so far, and which value each live tensor holds."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Arguments, Call, Value
from onnxdiff.core.converter import Converter, Tensor, Traits
from onnxdiff.core.place import Place
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.in_place import InPlace
from onnxdiff.recording.store import TensorWriter

Kind = Literal["input", "parameter", "constant", "result"]
Step = Callable[[Sequence[np.ndarray], Arguments | None, bool], tuple[np.ndarray, ...]]
"""Runs one call again, given its inputs, the arguments to replace, and whether to make the inputs contiguous."""


@dataclass(frozen=True)
class _Write:
    value: str
    traits: Traits
    place: Place


@dataclass
class _Binding:
    tensor: "weakref.ref[Any]"
    value: str
    missed: list[_Write] = field(default_factory=list)
    """Writes to its memory through other tensors. They become calls only if it is used again."""


class Tape:
    """Holds tensors weakly, so that recording keeps no activation alive."""

    def __init__(self, converter: Converter, store: TensorWriter, in_place: InPlace) -> None:
        self.values: dict[str, Value] = {}
        self.calls: list[Call] = []
        self.steps: list[Step] = []
        self.consumed: set[str] = set()
        self.arrays = store.tensors
        self._converter = converter
        self._store = store
        self._in_place = in_place
        self._bindings: dict[int, _Binding] = {}
        self._by_storage: dict[tuple[str, int], dict[int, _Binding]] = defaultdict(dict)

    def add_value(self, tensor: Tensor, kind: Kind, name: str | None = None) -> str:
        """Store what the tensor holds now as a new value."""
        name = name or self._fresh_name()
        self._in_place.store(name, tensor)
        return self.declare(tensor, kind, name)

    def declare(self, tensor: Tensor, kind: Kind, name: str) -> str:
        """Say that the tensor holds a value that is in the store already."""
        traits = self._converter.traits(tensor)
        self.values[name] = Value(name, traits.shape, traits.dtype, kind, traits.requires_grad)
        return self._bind(tensor, traits, name)

    def add_call(self, step: Step, **fields: Any) -> Call:
        call = Call(index=len(self.calls), **fields)
        self.calls.append(call)
        self.steps.append(step)
        self.consumed.update(call.inputs)
        return call

    def value_of(self, tensor: Tensor) -> str | None:
        """The tensor's value after all recorded writes to its memory. None for a tensor that was never seen."""
        binding = self._bindings.get(id(tensor))
        if binding is None or binding.tensor() is not tensor:
            return None
        for write in binding.missed:
            binding.value = self._carry_over(write, binding.value, self._converter.traits(tensor))
        binding.missed.clear()
        return binding.value

    def holds(self, tensor: Tensor, value: str) -> bool:
        """A weight that stays in place is checked once, when the run is over."""
        return value in self.arrays.held or same_bits(self._converter.to_array(tensor), self.arrays[value])

    def value_of_alias(self, tensor: Tensor) -> str | None:
        """The value of a known tensor of which this one is only another Python wrapper."""
        traits = self._converter.traits(tensor)
        for other, _ in self._sharing(tensor, traits):
            if (
                self._converter.traits(other) == traits
                and (value := self.value_of(other))
                and self.holds(tensor, value)
            ):
                return self._bind(tensor, traits, value)
        return None

    def note_write(self, tensor: Tensor, value: str, place: Place) -> None:
        traits = self._converter.traits(tensor)
        for _, binding in self._sharing(tensor, traits):
            binding.missed.append(_Write(value, traits, place))

    def note_gradient_flag(self, value: str, traits: Traits) -> None:
        """A forward can turn on gradients for a tensor without making a call."""
        if traits.requires_grad and not self.values[value].requires_grad:
            self.values[value] = replace(self.values[value], requires_grad=True)

    def _bind(self, tensor: Tensor, traits: Traits, value: str) -> str:
        binding = _Binding(weakref.ref(tensor), value)
        self._bindings[id(tensor)] = self._by_storage[traits.device, traits.storage][id(tensor)] = binding
        return value

    def _sharing(self, tensor: Tensor, traits: Traits) -> list[tuple[Tensor, _Binding]]:
        bindings = self._by_storage[traits.device, traits.storage]
        live = []
        for key, binding in list(bindings.items()):
            other = binding.tensor()
            if other is None or self._bindings[key] is not binding:
                del bindings[key]
            elif other is not tensor:
                live.append((other, binding))
        return live

    def _carry_over(self, write: _Write, before: str, traits: Traits) -> str:
        step = AliasWrite(traits, write.traits)
        if traits.shape != self.values[before].shape or not step.overlaps():
            return before
        after = self._fresh_name()
        self._store.add(after, step([self.arrays[before], self.arrays[write.value]])[0])
        self.values[after] = Value(after, traits.shape, traits.dtype, "result", traits.requires_grad)
        self.add_call(
            step,
            place=replace(write.place, op=f"{write.place.op} through a view"),
            arguments={},
            inputs=(before, write.value),
            roles=("input", "view"),
            outputs=(after,),
        )
        return after

    def _fresh_name(self) -> str:
        return f"%{len(self.values)}"
