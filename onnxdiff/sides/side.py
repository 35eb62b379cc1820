"""The narrow set of requests that the engine makes of a live model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Capture

if TYPE_CHECKING:
    from onnxdiff.core.inputs import Inputs
    from onnxdiff.recording.autograd import Gradients, Program
    from onnxdiff.recording.trainer import Arrays, StepInput, Trajectory
    from onnxdiff.sides.local import LocalSide

T = TypeVar("T")


class Replay(Protocol):
    def __call__(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """Run a recorded call natively on these inputs, with some arguments replaced, or raise `NotEvaluable`.

        The inputs may have other shapes and float types than the recorded ones. They get the recorded strides unless
        `contiguous`. A random call draws what it drew when recorded.
        """


class Side(Protocol):
    """One model with its inputs. Requests block; two sides can be driven from two threads."""

    def capture(self) -> Capture:
        """Run the model, record it and export its calls. An earlier capture's tensors must not be read any more."""

    def trace(self) -> Capture:
        """A capture that is only looked at for its structure, and so is neither checked nor audited."""

    def audit(self) -> tuple[Audit, ...]:
        """One audit for each call."""

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """See `Replay`."""

    def differentiate(self, program: "Program", arrays: Sequence[np.ndarray]) -> "Gradients":
        """See `Differentiate`."""

    def gradients(self, upstream: "Arrays") -> "Arrays":
        """This and the next two are those of `Trainer`, and may raise `NotEvaluable`."""

    def train(self, steps: int, upstream: "Arrays", start: "Arrays") -> "Trajectory": ...

    def follow(self, step_inputs: Sequence["StepInput"], changes: Mapping[str, Any]) -> "Trajectory": ...

    def perform(self, job: "Callable[[LocalSide], T]", doing: str) -> T:
        """Run `job` where the model lives, or raise `NotEvaluable`. `doing` completes "The worker crashed while"."""

    def use_inputs(self, inputs: "Inputs") -> None:
        """Take these for the next capture."""

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Overwrite these parameters, by value name. A buffer that no checkpoint would hold is left alone."""

    def save_weights(self, path: Path) -> None: ...


def both(first: Callable[[], T], second: Callable[[], T]) -> tuple[T, T]:
    """Make a request of each side at once."""
    # The pool is not waited for: after an error or Ctrl-C, closing the sides is what ends the other request.
    pool = ThreadPoolExecutor(1)
    try:
        other = pool.submit(second)
        return first(), other.result()
    finally:
        pool.shutdown(wait=False)
