"""The narrow set of requests that the engine makes of a live model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from onnxdiff.audit.result import Audit
from onnxdiff.capture.records import Arguments, Capture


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
        """Run the model, record it and export its calls. Later requests refer to the latest capture."""

    def audit(self) -> tuple[Audit, ...]:
        """One audit for each call."""

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """See `Replay`."""

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Overwrite these parameters, by value name."""

    def save_weights(self, path: Path) -> None: ...
