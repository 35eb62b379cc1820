"""Run a live model on trials, and leave it as it was. This runs where the model lives."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.converter import Converter, Model, Tensor
from onnxdiff.core.draws import seeded
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Recipe
from onnxdiff.core.nested import leaves
from onnxdiff.core.trial import Arrays, Trial, TrialRun
from onnxdiff.errors import DeviceLost, NotEvaluable
from onnxdiff.recording.autograd import backward
from onnxdiff.recording.failures import cause_of
from onnxdiff.recording.recording import Recording
from onnxdiff.recording.results import with_tensors
from onnxdiff.recording.runs import run_with_loss
from onnxdiff.recording.trainer import leaving_no_trace, stored
from onnxdiff.recording.trial_listener import TrialListener


def as_one_call(converter: Converter, recipe: Recipe, trial: Trial) -> tuple[Recipe, Inputs]:
    """Two calls become one, whose result is the list of theirs. So they can be recorded as any run is."""
    if trial.earlier is None:
        return recipe, trial.inputs
    calls = tuple((each.args, dict(each.kwargs)) for each in (trial.earlier, trial.inputs))
    return replace(recipe, loss=None, call_model=partial(_call_in_turn, converter, recipe)), Inputs(calls)


def _call_in_turn(converter: Converter, recipe: Recipe, model: Model, *calls: Any) -> list[Any]:
    return [run_with_loss(converter, model, recipe, args, kwargs) for args, kwargs in calls]


@dataclass(frozen=True)
class TrialRunner:
    converter: Converter
    model: Model
    recipe: Recipe
    recording: Recording
    native: Callable[[Inputs], Inputs]
    device: str
    folder: Path

    def first_that_runs(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        """Raises `NotEvaluable` with the last refusal if the model takes none of them."""
        changed = {name for trial in trials for name in trial.weights}
        recorded, refusal = self.recording.tensors, "there is nothing to try"
        with leaving_no_trace(
            self.converter, self.model, self.folder, recorded.held.keys() - changed, recorded
        ) as before:
            for position, trial in enumerate(trials):
                try:
                    for name, array in trial.weights.items():
                        self.converter.assign(before.parameters[name], array)
                    return position, self._run(trial)
                except DeviceLost:
                    raise
                except (Exception, SystemExit) as error:
                    refusal = cause_of(error)
                    before.restore()
        raise NotEvaluable(refusal)

    def _run(self, trial: Trial) -> TrialRun:
        converter, capture = self.converter, self.recording.capture
        recipe, inputs = as_one_call(converter, self.recipe, trial)
        native, listener = self.native(inputs), TrialListener(converter, trial, len(capture.readouts))
        with ExitStack() as stack:
            if trial.backward:
                stack.enter_context(converter.with_backward(self.model))
            else:
                stack.enter_context(self.recording.gradient_mode())
            if trial.same_draws:
                random.seed(0)
                np.random.seed(0)
            if not (trial.same_draws or trial.float64 or self.device != "cpu"):
                listener.only = {each.operation for each in trial.watched}
            # A listener turns a framework's fast paths off, so there is one only where it is needed.
            if listener.only is None or trial.watched or capture.readouts:
                stack.enter_context(converter.listening(listener))
            result = run_with_loss(converter, self.model, recipe, native.args, native.kwargs)
        tensors = {x: y for x, y in leaves(with_tensors(result, converter, self.device)) if converter.is_tensor(y)}
        outputs = {path: np.array(converter.to_array(tensor)) for path, tensor in tensors.items()}
        ends = [(tensors[x], seeded(seed, outputs[x].shape)) for seed, x in enumerate(trial.backward) if x in tensors]
        return TrialRun(outputs, self._gradients(ends) if ends else {}, listener.scores())

    def _gradients(self, ends: Sequence[tuple[Tensor, np.ndarray]]) -> Arrays:
        converter = self.converter
        trained = {x: y for x, y in converter.parameters(self.model).items() if converter.traits(y).requires_grad}
        floats = [(tensor, upstream) for tensor, upstream in ends if is_float(converter.traits(tensor).dtype)]
        found = zip(trained, backward(converter, floats, list(trained.values())), strict=True)
        return stored({name: array for name, array in found if array is not None}, self.folder)
