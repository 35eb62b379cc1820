"""`capture --steps N`: train with the model file's optimizer, and store a capture at the start and after each step."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.files import check_outputs
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LOSS, Mode
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.reference.formats import is_float
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.steps import step_folder
from onnxdiff.storage.writing import write_capture


def check_series_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OnnxdiffError(f"Cannot write a series to {folder}: it is in use. Remove it, or name a new folder.")
    check_outputs([], [folder.resolve().parent])


def write_series(side: Side, folder: Path, inputs: Inputs, *, model: str, mode: Mode) -> None:
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".onnxdiff-", dir=target.parent) as scratch:
        try:
            side.perform(_Stepping(Path(scratch, "new"), inputs, model, mode), "training the model")
        except NotEvaluable as error:
            raise OnnxdiffError(f"Cannot take the steps: {error}.") from error
        Path(scratch, "new").replace(target)


@dataclass(frozen=True)
class _Stepping:
    folder: Path
    inputs: Inputs
    model: str
    mode: Mode

    def __call__(self, side: LocalSide) -> None:
        def store(step: int) -> None:
            options = RunOptions(train=bool(self.mode.train), step=step)
            made = side.capture() if step else first
            write_capture(
                step_folder(self.folder, step), made, side.audit(), self.inputs, model=self.model, options=options
            )

        first = side.capture()
        side.trainer().walk(self.mode.steps, _upstream(first), store)


def _upstream(capture: Capture) -> dict[str, np.ndarray]:
    """One for a loss, or else seeded numbers that keep the objective at an output's size."""
    values = {path: capture.values[name] for path, name in capture.outputs.items()}
    if LOSS in values:
        return {LOSS: np.ones(values[LOSS].shape, np.float32)}
    return {
        path: np.asarray(np.random.default_rng(seed).standard_normal(value.shape) / np.sqrt(value.size), np.float32)
        for seed, (path, value) in enumerate(values.items())
        if is_float(value.dtype) and value.size
    }
