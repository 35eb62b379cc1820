"""Put a model and the random generators back as they were, so that each run starts from the same state."""

import random
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.converter import Converter, Model, Tensor
from onnxdiff.core.mode import ATTRIBUTE
from onnxdiff.core.nested import leaves
from onnxdiff.recording.in_place import InPlace
from onnxdiff.recording.store import StoredTensors, TensorWriter


@dataclass(frozen=True)
class RandomState:
    """The framework's generators, and the global ones of NumPy and Python, which a forward can draw from too."""

    framework: Any
    numpy: tuple[Any, ...]
    python: tuple[Any, ...]

    @classmethod
    def now(cls, converter: Converter) -> "RandomState":
        kind, keys, *rest = np.random.get_state()
        return cls(converter.random_state(), (kind, np.asarray(keys).tobytes(), *rest), random.getstate())

    def restore(self, converter: Converter) -> None:
        converter.set_random_state(self.framework)
        kind, keys, position, has_spare, spare = self.numpy
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_spare, spare))
        random.setstate(self.python)


@contextmanager
def drawing_from(state: RandomState | None, converter: Converter) -> Iterator[None]:
    """Run from this random state, if there is one, and then put the current one back."""
    current = RandomState.now(converter)
    if state is not None:
        state.restore(converter)
    try:
        yield
    finally:
        current.restore(converter)


class Attributes:
    """Each layer's attributes, and the contents of those that are containers: a forward may count, cache or rebind."""

    def __init__(self, converter: Converter, model: Model) -> None:
        self._saved: list[tuple[Any, Any]] = []
        for layer in converter.modules(model).values():
            helpers = [vars(each) for each in vars(layer).values() if _is_helper(converter, each)]
            for container in (x for held in (vars(layer), *helpers) for x in (held, *held.values())):
                if isinstance(container, dict):
                    self._saved.append((container, dict(container)))
                elif isinstance(container, list | set):
                    self._saved.append((container, list(container)))

    def restore(self) -> None:
        for container, contents in self._saved:
            # What the run left alone is not written to: it may be read-only, as the configs of diffusers are.
            # Most containers are empty tables of hooks.
            if not (container or contents) or _identities(container) == _identities(contents):
                continue
            if isinstance(container, list):
                container[:] = contents
                continue
            if list(container) != list(contents):
                container.clear()
            container.update(contents)


def _is_helper(converter: Converter, held: Any) -> bool:
    """A plain object that a layer holds, such as a cache."""
    return hasattr(held, "__dict__") and not (
        converter.is_tensor(held) or converter.is_model(held) or isinstance(held, type | ModuleType)
    )


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


class Snapshot:
    """A model's state before a run. Its tensors' values go into the store, under their dotted paths."""

    def __init__(
        self,
        converter: Converter,
        model: Model,
        store: TensorWriter,
        in_place: Container[str] = (),
        recorded: StoredTensors | None = None,
    ) -> None:
        """The weights `in_place` are not copied, and `lost` names those that it could not restore.

        A tensor that `recorded` has with the same bits is restored from there, and needs no copy either.
        """
        self._converter = converter
        self.lost: list[str] = []
        self._stored, self._copies = store.tensors, dict[str, StoredTensors]()
        self.parameters = dict(converter.parameters(model))
        self.constants = attribute_tensors(converter, model, self.parameters)
        left = {name: tensor for name, tensor in self.parameters.items() if name in in_place}
        self.in_place = InPlace(converter, store, left, recorded)
        for name, tensor in (self.parameters | self.constants).items():
            if name in left:
                continue
            array = converter.to_array(tensor)
            if recorded and name in recorded.slots and same_bits(array, recorded[name]):
                self._copies[name] = recorded
            else:
                store.add(name, array)
        self._attributes = Attributes(converter, model)
        self._random = RandomState.now(converter)
        self._model, self._counters = model, _counters(converter, model)
        self._empty = {
            name
            for path, layer in converter.modules(model).items()
            for held in (vars(layer), *(each for each in vars(layer).values() if isinstance(each, dict)))
            for key, value in held.items()
            if value is None and (name := f"{path}.{key}".lstrip("."))
        }

    def has_grown(self) -> bool:
        """Whether the model has built weights since. State that started as None is none, and goes with `restore`."""
        converter, unsaved = self._converter, self._converter.unsaved(self._model)
        return any(
            name not in self._empty or converter.traits(tensor).requires_grad
            for name, tensor in converter.parameters(self._model).items()
            if name not in self.parameters and name not in unsaved
        )

    def changed_attributes(self) -> dict[str, Any]:
        now = _counters(self._converter, self._model)
        return {ATTRIBUTE + name: value for name, value in now.items() if self._counters.get(name, value) != value}

    def changed_tensors(self) -> dict[str, Tensor]:
        """Those that hold other values by now, bar the ones that were not copied."""
        copied = {name: x for name, x in (self.parameters | self.constants).items() if name not in self._stored.held}
        return {name: x for name, x in copied.items() if not same_bits(self._converter.to_array(x), self._copy(name))}

    def restore(self, *, attributes: bool = True) -> None:
        if attributes:
            self._attributes.restore()
        for name, tensor in self.changed_tensors().items():
            self._converter.assign(tensor, self._copy(name))
        self.lost += self.in_place.changed()
        self._random.restore(self._converter)

    def _copy(self, name: str) -> np.ndarray:
        return self._copies.get(name, self._stored)[name]


def attribute_tensors(converter: Converter, model: Model, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that the layers hold without registering them, directly or in a plain helper object."""
    seen = {id(tensor) for tensor in parameters.values()}
    found = {}
    for path, layer in converter.modules(model).items():
        # Most of a layer's attributes are empty tables of hooks.
        for name, leaf in leaves({k: x for k, x in vars(layer).items() if not isinstance(x, dict) or x}, path):
            held = {f"{name}.{key}": each for key, each in vars(leaf).items()} if _is_helper(converter, leaf) else {}
            for full_name, each in {name: leaf, **held}.items():
                if converter.is_tensor(each) and id(each) not in seen and full_name not in parameters:
                    seen.add(id(each))
                    found[full_name] = each
    return found


def _counters(converter: Converter, model: Model) -> dict[str, Any]:
    """The layers' whole numbers, flags and texts. A float is a time, or comes from a tensor that Python reads."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in converter.modules(model).items()
        for name, value in vars(layer).items()
        if type(value) in (int, bool, str)
    }
