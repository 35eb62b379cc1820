"""Run one model several times from the same state, plainly or recorded."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.capture import Capture, Readout, Remark
from onnxdiff.core.converter import Converter, Model, Tensor
from onnxdiff.core.mode import ATTRIBUTE, LABEL, LOSS, NO_RECIPE, Recipe
from onnxdiff.core.nested import leaves, map_leaves
from onnxdiff.errors import OnnxdiffError, OutOfSpace, short_reason
from onnxdiff.recording.in_place import large_weights
from onnxdiff.recording.raising import failure_of
from onnxdiff.recording.recorder import Recorder
from onnxdiff.recording.results import closed_objects, literals_in, opened, with_tensors
from onnxdiff.recording.snapshot import Snapshot, attribute_tensors
from onnxdiff.recording.store import TensorWriter
from onnxdiff.recording.tape import Tape
from onnxdiff.reference.runtime import placement


def run_with_loss(
    converter: Converter, model: Model, recipe: Recipe, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The model's result, opened. With a loss, its outputs by path, and the loss as one more."""
    run, loss = partial(recipe.call_model, model) if recipe.call_model else model, recipe.loss
    result = run(*args, **{name: value for name, value in kwargs.items() if name != LABEL})
    outputs = opened(result, converter.is_tensor)
    return outputs if loss is None else {**dict(leaves(outputs)), LOSS: loss(result, kwargs.get(LABEL))}


@dataclass(frozen=True)
class RecordedRun:
    capture: Capture
    """It has no calls yet. The tape has them."""
    tape: Tape
    recorder: Recorder
    grew: bool
    """The run made new parameters."""


class Runs:
    """Runs of one model on fresh copies of its inputs. Each leaves the model as it was."""

    def __init__(
        self,
        converter: Converter,
        model: Model,
        arguments: Any,
        device: str,
        path: Path,
        recipe: Recipe = NO_RECIPE,
        spent: Path | None = None,
        *,
        in_place: bool = False,
    ) -> None:
        self.remarks: list[Remark] = []
        self._converter = converter
        self._model = model
        self._recipe = recipe
        self._arguments = arguments
        self._device = device
        self._path = path
        self.mode: Callable[[], AbstractContextManager[None]] = converter.saving_nothing
        self._take_snapshot(large_weights(converter, model) if in_place else (), spent=spent)

    @property
    def holds_weights(self) -> bool:
        return bool(self._store.tensors.held)

    def first(self) -> dict[str, np.ndarray]:
        """A plain run, which also finds out whether the model takes gradients itself, or can run only without."""
        if self.mode is not nullcontext:
            with suppress(Exception):  # One that is the model's own comes again.
                return self.plain()
            self.mode = nullcontext
        try:
            return self.plain()
        except OnnxdiffError:
            raise
        except Exception as error:
            self.mode = self._converter.without_gradients
            try:
                outputs = self.plain()
            except Exception:
                outputs = None
            if outputs is None:
                raise
            self.remarks.append(Remark(f"The model runs only with gradients off ({short_reason(error)})."))
            return outputs

    def unprepared(self) -> RecordedRun | None:
        """A recorded run with no plain one before it. None for a model that needs `first`, or that fails."""
        try:
            run = self.recorded()
        except OutOfSpace:
            raise
        except Exception:
            if self.holds_weights:
                self._copy_what_is_written()
            return None
        complete = run.capture.outputs and (LOSS in run.capture.outputs or not self._recipe.loss)
        return run if complete and not run.grew else None

    def plain(self) -> dict[str, np.ndarray]:
        args, kwargs = self._fresh_arguments()[0]
        try:
            with self.mode():
                result = self._entry(*args, **kwargs)
            outputs = {path: np.array(self._converter.to_array(each)) for path, each in self._tensors(result).items()}
            built_lazily = self.before.has_grown() and self._may_grow
        except BaseException:
            self.before.restore()
            raise
        self.before.restore(attributes=not built_lazily)
        if built_lazily:
            self._take_snapshot(set(self._store.tensors.held), may_grow=False)  # No recorded run has written to those.
            return self.plain()
        if self._recipe.loss and LOSS not in outputs:
            raise OnnxdiffError("loss(output, label) returned no single tensor. Return the loss itself.")
        if not outputs and not literals_in(result):
            raise OnnxdiffError(
                f"The model's result, of type {type(result).__name__}, has no tensor in it. "
                "Return a tensor, or tensors in a tuple, list, dict or dataclass."
            )
        return outputs

    def recorded(self, older: Sequence[Tensor] = (), *, raising: bool = False) -> RecordedRun:
        """A recorded run, in which the `older` tensors count as constants. `raising`, it may end in an exception."""
        tape = Tape(self._converter, self._store, self.before.in_place)
        for name, tensor in self.before.parameters.items():
            tape.declare(tensor, "parameter", name)
        for name, tensor in self.before.constants.items():
            tape.declare(tensor, "constant", name)
        (args, kwargs), inside_arguments = self._fresh_arguments()
        for position, tensor in enumerate([*older, *inside_arguments]):
            tape.add_value(tensor, "constant", f"constant:{position}")
        inputs = {
            path: tape.value_of(tensor) or tape.add_value(tensor, "input", f"input:{path}")
            for path, tensor in (self._tensors(args) | self._tensors(kwargs)).items()
        }
        recorder = Recorder(self._converter, self._model, tape, self.before)
        result = failure = None
        try:
            try:
                with nullcontext() if raising else self.mode():
                    result = recorder.run(self._model, self._entry, args, kwargs)
            except Exception as error:
                if not raising or recorder.raised is None or isinstance(error, OnnxdiffError):
                    raise
                failure = failure_of(error, recorder.raised, tape, self._converter)
            outputs = {path: value for path, leaf in leaves(result) if (value := tape.value_of(leaf))}
            literals = literals_in(result) | self.before.changed_attributes()
            attributes = attribute_tensors(self._converter, self._model, self.before.parameters)
            state = written_state(self._converter, self._model, self.before, tape, recorder, attributes)
            grew, kept = self.before.has_grown(), self._kept(tape, attributes)
        finally:
            self.before.restore()
        capture = Capture(
            calls=(),
            values=tape.values,
            tensors=tape.arrays,
            inputs=inputs,
            outputs=outputs,
            environment={"framework": self._converter.name, **self._converter.environment(), **placement(self._device)},
            readouts=(*recorder.readouts, *kept),
            remarks=(*recorder.remarks, *closed_objects(result, self._converter.is_tensor)),
            state={} if failure else state,
            literals=literals,
            unsaved=tuple(sorted(self._converter.unsaved(self._model) or ())),
            failure=failure,
        )
        return RecordedRun(capture, tape, recorder, grew)

    def _copy_what_is_written(self) -> None:
        """Record the other ways that `first` may try, since a plain run announces no write."""
        usual = self.mode
        modes: list[Callable[[], AbstractContextManager[None]]] = [nullcontext, self._converter.without_gradients]
        try:
            for mode in modes:
                self.mode = mode
                with suppress(Exception):
                    self.recorded()
                    return
        finally:
            self.mode = usual

    def _kept(self, tape: Tape, attributes: Mapping[str, Tensor]) -> list[Readout]:
        """The results that the run leaves in new attributes, as a streaming model does for its next call."""
        places = {value: call.place for call in tape.calls for value in call.outputs}
        return [
            Readout(value, replace(places[value], op=ATTRIBUTE + name), len(tape.calls))
            for name, tensor in attributes.items()
            if name not in self.before.constants and (value := tape.value_of(tensor)) and value in places
        ]

    def _take_snapshot(self, in_place: Container[str], *, may_grow: bool = True, spent: Path | None = None) -> None:
        self._may_grow = may_grow
        self._store = TensorWriter(self._path, spent=spent)
        self.before = Snapshot(self._converter, self._model, self._store, in_place)

    def _entry(self, /, *args: Any, **kwargs: Any) -> Any:
        result = run_with_loss(self._converter, self._model, self._recipe, args, kwargs)
        return with_tensors(result, self._converter, self._device)

    def _fresh_arguments(self) -> tuple[Any, list[Tensor]]:
        """Copies of the arguments, and the tensors inside those that are no containers, such as a key-value cache."""
        converter = self._converter
        copies: dict[int, Tensor] = {}
        inner: dict[int, Any] = {}

        def fresh(leaf: Any) -> Any:
            if converter.is_tensor(leaf):
                if id(leaf) not in copies:
                    traits = converter.traits(leaf)
                    copies[id(leaf)] = converter.to_tensor(converter.to_array(leaf), traits.device, traits)
                return copies[id(leaf)]
            try:
                return leaf if callable(leaf) else copy.deepcopy(leaf, inner)
            except Exception:
                # What cannot be copied is shared. If the model changes it, the two runs differ and a remark says so.
                return leaf

        arguments = map_leaves(self._arguments, fresh)
        return arguments, [each for each in inner.values() if converter.is_tensor(each)]

    def _tensors(self, tree: Any) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in leaves(tree) if self._converter.is_tensor(leaf)}


def written_state(
    converter: Converter,
    model: Model,
    before: Snapshot,
    tape: Tape,
    recorder: Recorder,
    attributes: Mapping[str, Tensor],
) -> dict[str, str]:
    state = {}
    for name, tensor in converter.parameters(model).items():
        last = tape.value_of(tensor)
        if last is None or not tape.holds(tensor, last):
            recorder.remarks.append(Remark(f"Code outside the framework changed {name}, which was not judged."))
        elif name in before.parameters and recorder.unchanged.get(last, last) != name:
            state[name] = last
    for name, tensor in attributes.items():
        last = tape.value_of(tensor)
        if last and name in before.constants and recorder.unchanged.get(last, last) != name:
            state[name] = last
    return state
