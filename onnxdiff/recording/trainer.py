"""Train a live model for a few steps as its user would, and then put it back as it was."""

import inspect
import uuid
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.converter import (
    Converter,
    Listener,
    Model,
    Optimizer,
    Setting,
)
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Recipe
from onnxdiff.core.nested import leaves
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable, OnnxdiffError, short_reason
from onnxdiff.recording.autograd import backward
from onnxdiff.recording.failures import user_error
from onnxdiff.recording.in_place import MOST_COPIED
from onnxdiff.recording.runs import run_with_loss
from onnxdiff.recording.snapshot import Snapshot
from onnxdiff.recording.steady import SteadyRun
from onnxdiff.recording.store import StoredTensors, TensorWriter

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class StepInput:
    """What an optimizer is given at one step."""

    weights: Arrays
    gradients: Arrays
    loss: float


@dataclass(frozen=True)
class StepOutput:
    """One step."""

    loss: float
    gradients: Arrays
    """As the backward pass gave them, before any clipping."""
    weights: Arrays
    """The trained parameters, after the step."""
    settings: Mapping[str, Setting]


@dataclass(frozen=True)
class Trajectory:
    steps: tuple[StepOutput, ...]
    optimizer: Place


@dataclass(frozen=True)
class Pass:
    """A model's own forward and backward pass, in the middle of training."""

    loss: float
    gradients: Arrays
    state: Arrays
    """The tensors that no optimizer trains and that have changed since the start, as they were before this pass."""
    numbers: Sequence[tuple[Place, str, float]]
    """The Python numbers that the calls were given, each with its argument's name."""


@dataclass(frozen=True)
class Trainer:
    """`upstream` holds a gradient for some outputs, by path. The loss is the sum of their products with those."""

    converter: Converter
    model: Model
    recipe: Recipe
    inputs: Callable[[], Inputs]
    folder: Path
    unwritten: Container[str] = ()
    """Large weights that a run was seen to leave alone. Only an optimizer's steps need a copy of those."""

    def gradients(self, upstream: Arrays, listener: Listener | None = None) -> Arrays:
        """The parameters' gradients from the model's own backward pass. `listener` is told of the forward pass."""
        with leaving_no_trace(self.converter, self.model, self.folder, self.unwritten):
            return self._stored(self._backward(upstream, listener)[1])

    def train(self, steps: int, upstream: Arrays, start: Arrays) -> Trajectory:
        """Run freely, with some weights replaced at the start."""
        with leaving_no_trace(self.converter, self.model, self.folder):
            self._load(start)
            optimizer = self._optimizer()
            taken = [self._step(optimizer, *self._backward(upstream), keep=True) for _ in range(steps)]
            return Trajectory(tuple(taken), self._place(optimizer))

    def walk(self, steps: int, upstream: Arrays, visit: Callable[[int], None]) -> None:
        """Run freely, and call `visit` with the number of steps taken: at the start and after each."""
        with leaving_no_trace(self.converter, self.model, self.folder):
            optimizer = self._optimizer()
            for step in range(steps):
                visit(step)
                self._step(optimizer, *self._backward(upstream), keep=False)
            visit(steps)

    def follow(self, step_inputs: Sequence[StepInput], changes: Mapping[str, Any]) -> Trajectory:
        """Take one step from each input, with some settings changed. The optimizer keeps its own state."""
        with leaving_no_trace(self.converter, self.model, self.folder):
            optimizer, taken = self._optimizer(), []
            for meaning, value in changes.items():
                by_name = isinstance(value, Mapping)
                optimizer.change(meaning, {id(self._trained()[x]): value[x] for x in value} if by_name else value)
            for step_input in step_inputs:
                self._load(step_input.weights)
                taken.append(self._step(optimizer, step_input.loss, step_input.gradients, keep=False))
            return Trajectory(tuple(taken), self._place(optimizer))

    def passes(self, step_inputs: Sequence[StepInput], upstream: Arrays, same_draws: bool) -> list[Pass]:
        """Run the model on each input's weights. Its counters, buffers and averages move on as in training."""
        with leaving_no_trace(self.converter, self.model, self.folder) as before:
            optimizer, trained, found = self._optimizer(), self._trained(), []
            for step_input in step_inputs:
                self._load(step_input.weights)
                state = {name: self.converter.to_array(x) for name, x in before.changed_tensors().items()}
                kept = self._stored({name: x for name, x in state.items() if name not in trained})
                listener = SteadyRun(self.converter, same_draws=same_draws)
                loss, gradients = self._backward(upstream, listener)
                found.append(Pass(loss, self._stored(gradients), kept, listener.numbers))
                self._step(optimizer, step_input.loss, step_input.gradients, keep=False)
            return found

    def look_ahead(self, steps: int) -> Mapping[str, Setting]:
        """See `Optimizer.look_ahead`."""
        with leaving_no_trace(self.converter, self.model, self.folder):
            return named_settings(self._optimizer().look_ahead(steps), self._trained())

    def clipped(self, gradients: Arrays) -> Arrays:
        """What the optimizer's clipping leaves of these gradients."""
        with leaving_no_trace(self.converter, self.model, self.folder):
            self._give(gradients)
            found = self._optimizer().clipped()
            held = {name: found[id(x)] for name, x in self._trained().items() if id(x) in found}
            return self._stored({name: self.converter.to_array(x) for name, x in held.items()})

    def _forward(self, listener: Listener | None) -> Any:
        inputs = self.inputs()
        run = partial(run_with_loss, self.converter, self.model, self.recipe, inputs.args, inputs.kwargs)
        if listener is None:
            return run()
        with self.converter.listening(listener):
            return listener.module(self.model, inputs.args, inputs.kwargs, run)

    def _backward(self, upstream: Arrays, listener: Listener | None = None) -> tuple[float, Arrays]:
        trained = self._trained()
        try:
            with self.converter.with_backward(self.model):
                outputs = dict(leaves(self._forward(listener)))
            ends = [(outputs[p], array) for p, array in upstream.items() if self.converter.is_tensor(outputs[p])]
            loss = sum(float(np.vdot(self.converter.to_array(end).astype(np.float64), up)) for end, up in ends)
            found = backward(self.converter, ends, list(trained.values()))
        except Exception as error:
            raise NotEvaluable(f"the model's own backward pass fails ({short_reason(error)})") from error
        return loss, {name: array for name, array in zip(trained, found, strict=True) if array is not None}

    def _step(self, optimizer: Optimizer, loss: float, gradients: Arrays, *, keep: bool) -> StepOutput:
        converter, trained = self.converter, self._trained()
        settings = named_settings(optimizer.settings(), trained)
        self._give(gradients)
        try:
            optimizer.step(loss)
        except Exception as error:
            raise user_error("The optimizer's step fails", error, "Check that step() runs with no argument.") from error
        for tensor in trained.values():
            converter.set_gradient(tensor, None)
        weights = self._stored({name: converter.to_array(tensor) for name, tensor in trained.items()})
        return StepOutput(loss, self._stored(gradients) if keep else {}, weights, settings)

    def _give(self, gradients: Arrays) -> None:
        converter, trained = self.converter, self._trained()
        for name in trained.keys() & gradients.keys():
            device = converter.traits(trained[name]).device
            converter.set_gradient(trained[name], converter.to_tensor(gradients[name], device))

    def _optimizer(self) -> Optimizer:
        assert self.recipe.optimizer is not None
        advice = "It must take the model and return an optimizer, or an optimizer and its scheduler."
        try:
            made = self.recipe.optimizer(self.model)
        except Exception as error:
            raise user_error("optimizer(model) fails", error, advice) from error
        parts = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if (optimizer := self.converter.optimizer(*parts)) is None:
            raise OnnxdiffError(f"optimizer(model) returned a {type(parts[0]).__name__}. {advice}")
        return optimizer

    def _place(self, optimizer: Optimizer) -> Place:
        """The line of `optimizer()` that names the class, or else its first."""
        maker, short = self.recipe.optimizer, optimizer.name.rpartition(".")[2]
        assert maker is not None
        with suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(maker)
            offset = next((index for index, line in enumerate(lines) if f"{short}(" in line), 0)
            return Place("", optimizer.name, inspect.getsourcefile(maker), first + offset)
        return Place("", optimizer.name, None, None)

    def _trained(self) -> dict[str, Any]:
        parameters = self.converter.parameters(self.model)
        return {name: tensor for name, tensor in parameters.items() if self.converter.traits(tensor).requires_grad}

    def _load(self, weights: Arrays) -> None:
        parameters = self.converter.parameters(self.model)
        for name, array in weights.items():
            self.converter.assign(parameters[name], array)

    def _stored(self, arrays: Arrays) -> Arrays:
        return stored(arrays, self.folder)


def named_settings(settings: Mapping[str, Setting], parameters: Mapping[str, Any]) -> dict[str, Setting]:
    """With the parameters' names in place of their `id`."""
    names = {id(tensor): name for name, tensor in parameters.items()}
    return {
        meaning: replace(each, by_parameter={names[x]: y for x, y in each.by_parameter.items() if x in names})
        for meaning, each in settings.items()
    }


@contextmanager
def leaving_no_trace(
    converter: Converter,
    model: Model,
    folder: Path,
    unwritten: Container[str] = (),
    recorded: StoredTensors | None = None,
) -> Iterator[Snapshot]:
    path, spent = folder / f"{uuid.uuid4().hex}.tensors", folder / "spent snapshot"
    before = Snapshot(converter, model, TensorWriter(path, spent=spent), unwritten, recorded)
    try:
        yield before
    finally:
        for tensor in before.parameters.values():
            if converter.traits(tensor).requires_grad:
                converter.set_gradient(tensor, None)
        before.restore()
        if recorded and before.lost:
            recorded.forget(before.lost)  # With its old digest, every later run would seem to have changed it.
        if path.exists() and path.stat().st_size <= MOST_COPIED:
            path.replace(spent)  # Each trial takes a snapshot, and new pages of a file are dear.
        path.unlink(missing_ok=True)
    if before.lost:
        raise NotEvaluable(f"the model changed {before.lost[0]}, of which there was no copy")


def stored(arrays: Arrays, folder: Path) -> Arrays:
    """The arrays in a file, so that several steps of a large model need no memory and cross to a worker by name."""
    writer = TensorWriter(folder / f"{uuid.uuid4().hex}.tensors")
    for name, array in arrays.items():
        writer.add(name, array)
    return writer.tensors
