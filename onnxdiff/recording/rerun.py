"""Replay code that the converter cannot see (NumPy, C++, a Triton kernel) by running the layer around it again.

The recorder numbers every *access* to a tensor: as an operand, a result, a readout, or a layer's argument or result.
A second run of the layer makes the same accesses in the same order. So it can overwrite the hidden code's inputs at
theirs, and stop at the one where the hidden code's result first showed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter, Model, Operation, ReadInto, Tensor, Traits
from onnxdiff.core.nested import map_leaves, select
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.snapshot import Attributes, RandomState, drawing_from
from onnxdiff.recording.store import StoredTensors


class Stored:
    """Stands for a tensor among a layer's arguments."""

    def __init__(self, value: str, traits: Traits) -> None:
        self.value = value
        self.traits = traits


@dataclass
class Read:
    access: int
    place: Place
    used: bool = False
    """Hidden code has given a tensor since."""
    is_array: bool = False
    """Otherwise only its address was taken."""


@dataclass
class Invocation:
    """One run of one layer."""

    path: str
    layer: Model
    run: Callable[..., Any]
    """The layer itself, or a function around the whole model, of which no converter tells."""
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    """With `Stored` for each tensor."""
    random_state: RandomState
    start: int
    """The number of its first access."""
    reads: dict[str, Read] = field(default_factory=dict)
    """The values that were read out as arrays, or whose addresses were taken."""
    made_number: bool = False

    @property
    def has_arrays(self) -> bool:
        """Whether Python holds values of tensors, from which it could make new ones."""
        return any(read.is_array for read in self.reads.values())


@dataclass(frozen=True)
class Source:
    """An input of hidden code."""

    value: str
    access: int | None
    """Counted from the layer's start. None for a parameter, which is overwritten before the layer runs."""


class BaseListener:
    """A listener that lets everything pass, and does not listen to itself."""

    busy = False
    only: Collection[str] | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            return proceed()

    def module(self, module: Model, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        return proceed()

    def read(self, tensor: Tensor, into: ReadInto, proceed: Callable[[], Any]) -> Any:
        with self.paused():
            return proceed()

    def remark(self, message: str) -> None:
        """The recording has it already."""


@dataclass(frozen=True)
class LayerStep:
    converter: Converter
    arrays: StoredTensors
    invocation: Invocation
    sources: tuple[Source, ...]
    parameters: Mapping[str, Tensor]
    target: int
    occasion: str
    """What the target access was part of. Anything else there means that the layer took another branch."""

    def __call__(
        self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        recorded = [self.arrays[source.value] for source in self.sources]
        if overrides or [each.shape for each in inputs] != [each.shape for each in recorded]:
            raise NotEvaluable("code outside the framework has no arguments, and runs only on the recorded shapes")
        given = {
            source: np.asarray(array, like.dtype)
            for source, array, like in zip(self.sources, inputs, recorded, strict=True)
        }
        substitutes, taken = {source.access: array for source, array in given.items()}, []

        undo = ExitStack()

        def visit(access: int, tensor: Tensor, occasion: str) -> None:
            if access == self.target:
                if occasion == self.occasion:
                    taken.append(np.array(self.converter.to_array(tensor)))
                raise _TargetReached
            if access in substitutes:
                self._overwrite(tensor, substitutes[access], undo)

        listener = AccessListener(self.converter, visit)
        args, kwargs = map_leaves(self.invocation.arguments, self._revive)
        with self._leaving_no_trace(), undo, drawing_from(self.invocation.random_state, self.converter):
            for source, array in given.items():
                if source.access is None:
                    self._overwrite(self.parameters[source.value], array, undo)
            with suppress(_TargetReached), self.converter.listening(listener):
                if self.invocation.run is self.invocation.layer:
                    self.invocation.layer(*args, **kwargs)
                else:
                    listener.module(self.invocation.layer, args, kwargs, lambda: self.invocation.run(*args, **kwargs))
        if not taken:
            raise NotEvaluable("the layer takes another branch on these inputs")
        return (taken[0],)

    def _revive(self, leaf: Any) -> Any:
        if isinstance(leaf, Stored):
            return self.converter.to_tensor(self.arrays[leaf.value], leaf.traits.device, leaf.traits)
        return leaf

    def _overwrite(self, tensor: Tensor, array: np.ndarray, undo: ExitStack) -> None:
        """The tensor may be a weight of any layer, or a view of one, so its values are put back."""
        before = np.array(self.converter.to_array(tensor))

        def put_back() -> None:
            if self.converter.traits(tensor).shape == before.shape:
                self.converter.assign(tensor, before)

        undo.callback(put_back)
        self.converter.assign(tensor, array)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        converter, layer = self.converter, self.invocation.layer
        attributes = Attributes(converter, layer)
        # A weight is still held only if the recorded run did not write to it.
        held = {id(tensor) for name, tensor in self.parameters.items() if name in self.arrays.held}
        writable = [tensor for tensor in converter.parameters(layer).values() if id(tensor) not in held]
        saved = [(tensor, np.array(converter.to_array(tensor))) for tensor in writable]
        try:
            yield
        finally:
            attributes.restore()
            for tensor, array in saved:
                converter.assign(tensor, array)


class _TargetReached(BaseException):
    """Ends the run early. It is no `Exception`, so that the model's own handlers let it through."""


class AccessListener(BaseListener):
    """Shows `visit` each access of a run: its number, its tensor and what it was part of."""

    def __init__(self, converter: Converter, visit: Callable[[int, Tensor, str], None]) -> None:
        self._converter = converter
        self._visit = visit
        self._accesses = count()

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        self._see(operands, operation.name)
        with self.paused():
            result = proceed()
        self._see((result, operands), operation.name)
        return result

    def module(self, module: Model, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        self._see((args, kwargs), "arguments")
        result = proceed()
        self._see(result, "result")
        return result

    def read(self, tensor: Tensor, into: ReadInto, proceed: Callable[[], Any]) -> Any:
        self._see(tensor, into)
        with self.paused():
            return proceed()

    def _see(self, tree: Any, occasion: str) -> None:
        with self.paused():
            for tensor in select(tree, self._converter.is_tensor):
                self._visit(next(self._accesses), tensor, occasion)
