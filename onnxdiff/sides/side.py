"""What the engine can ask of one model, whether that is live or a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.trial import Trial, TrialRun
from onnxdiff.errors import NotEvaluable

if TYPE_CHECKING:  # importing onnx can wait until the workers are on their way
    from onnxdiff.core.capture import Arguments, Capture
    from onnxdiff.core.converter import Setting
    from onnxdiff.core.program import BackwardPass, Gradients
    from onnxdiff.recording.trainer import Arrays, Pass, StepInput, Trajectory
    from onnxdiff.sides.variant import Variant

T = TypeVar("T")
U = TypeVar("U")


class Side(ABC):
    """One model with its inputs. Requests block; two sides can be driven from two threads."""

    replays = True
    """It can run a recorded call again, on other inputs."""
    live = True
    """It is a model in its framework, here: it takes gradients and steps, and does what `perform` is given."""
    has_process = False
    """Its requests run in a process of their own, and leave the engine free."""

    @abstractmethod
    def capture(self) -> "Capture":
        """Run the model, record it and export its calls. An earlier capture's tensors must not be read any more."""

    def trace(self, briefly: bool = False) -> "Capture":
        """A capture for its structure, so neither checked nor audited. `briefly`, it may be of one sample."""
        return self.capture()

    def trace_variant(self, variant: "Variant") -> "Capture":
        """A trace of another run. Where the model cannot run so, that is `NotEvaluable` and ends nothing."""
        if variant.train or variant.layers or not self.replays:
            raise NotEvaluable("a file runs only as it was stored")
        self.use_inputs(variant.inputs)
        return self.trace()

    def run_first(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        """Run the whole model on the first of these that it takes, after a capture. Else it is `NotEvaluable`."""
        raise NotEvaluable("a capture cannot run on other inputs")

    def use_trial(self, trial: Trial | None) -> None:
        """Take its inputs for the next captures, which leave earlier ones readable. None goes back."""
        raise NotEvaluable("a capture cannot run on other inputs")

    @contextmanager
    def on_trial(self, trial: Trial, usual_weights: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Inside, a capture is one of this trial."""
        self.use_trial(replace(trial, weights={}))
        try:
            if trial.weights:
                self.load_weights(trial.weights)
            yield
        finally:
            if trial.weights:
                self.load_weights(usual_weights)
            self.use_trial(None)

    @abstractmethod
    def audit(self) -> tuple[Audit, ...]:
        """One audit for each call."""

    @abstractmethod
    def use_inputs(self, inputs: Inputs) -> None:
        """Take these for the next capture."""

    @abstractmethod
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Overwrite these parameters, by value name. A buffer that no checkpoint would hold is left alone."""

    @abstractmethod
    def save_weights(self, path: Path) -> None: ...

    def spill(self) -> None:
        """Move the large weights to a file, which frees their memory. It must come before the first capture."""
        raise NotEvaluable("this side has no process of its own")

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: "Arguments | None" = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """See `Replay`."""
        raise NotEvaluable("this side is a stored capture, which cannot run its calls again")

    def perform(self, job: Callable[[Any], T], doing: str) -> T:
        """Call `job` with the `LocalSide` where the model lives. `doing` completes "The worker crashed while"."""
        raise NotEvaluable(f"{doing} takes a live model, and this side is a file")

    def with_file(self, job: Callable[[Any], T], doing: str) -> T:
        """As `perform`, with the `OnnxSide` of an exported file."""
        raise NotEvaluable(f"{doing} takes an exported file")

    def differentiate(self, request: "BackwardPass") -> "Gradients":
        return self.perform(partial(_call, "recording.differentiate", request), "running a backward pass")

    def gradients(self, upstream: "Arrays") -> "Arrays":
        """This and the methods below are those of `Trainer`."""
        return self.perform(partial(_call, "trainer.gradients", upstream), "running the model's backward pass")

    def train(self, steps: int, upstream: "Arrays", start: "Arrays") -> "Trajectory":
        return self.perform(partial(_call, "trainer.train", steps, upstream, start), "training the model")

    def follow(self, inputs: Sequence["StepInput"], changes: Mapping[str, Any]) -> "Trajectory":
        return self.perform(partial(_call, "trainer.follow", inputs, changes), "running the optimizer")

    def passes(self, inputs: Sequence["StepInput"], upstream: "Arrays", same_draws: bool) -> "list[Pass]":
        return self.perform(partial(_call, "trainer.passes", inputs, upstream, same_draws), "training the model")

    def look_ahead(self, steps: int) -> "Mapping[str, Setting]":
        return self.perform(partial(_call, "trainer.look_ahead", steps), "running the schedule")

    def clipped(self, gradients: "Arrays") -> "Arrays":
        return self.perform(partial(_call, "trainer.clipped", gradients), "clipping gradients")


def _call(method: str, *arguments: Any) -> Any:
    """A job that can be sent to a worker. The last argument is the side."""
    return attrgetter(method)(arguments[-1])(*arguments[:-1])


def both(first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
    """Make a request of each side at once."""
    # The pool is not waited for: after an error or Ctrl-C, closing the sides is what ends the other request.
    pool = ThreadPoolExecutor(1)
    try:
        other = pool.submit(second)
        return first(), other.result()
    finally:
        pool.shutdown(wait=False)
