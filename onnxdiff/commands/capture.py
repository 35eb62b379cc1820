"""Run one model and store the run. The command goes through this too."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxdiff.commands.api import _as_inputs
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.core.mode import LABEL, Mode, Recipe
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject, subject


def capture(
    model: Any,
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    backward: bool = False,
    steps: int = 0,
    label: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    device: str | None = None,
    python: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    verbose: bool = False,
) -> Path:
    """Run a model, audit it, and store both in the folder `output`, which can then stand for the model.

    >>> onnxdiff.capture(torch_model, x, "golden")
    >>> report = onnxdiff.compare(paddle_model, "golden")

    The arguments are as in `compare`, with one `loss` and `optimizer` for a live model. An earlier capture in `output`
    is replaced, and any other folder with files in it is refused. `steps` makes it a series, as `record` writes one.

    Raises `OnnxdiffError` where the model cannot be run or the folder not written.
    """
    store_run(
        subject(model, device, Recipe(loss, optimizer), python),
        _as_inputs(inputs, {**(kwargs or {}), **({} if label is None else {LABEL: label})}),
        Path(output),
        mode=Mode(train, backward, steps),
        timeout=timeout,
        verbose=verbose,
        progress=lambda step: print(step, file=sys.stderr) if verbose else None,
    )
    return Path(output)


def store_run(
    model: Subject,
    inputs: Inputs,
    folder: Path,
    *,
    mode: Mode,
    timeout: float | None = None,
    verbose: bool = False,
    progress: Callable[[str], None],
) -> str:
    """Write the capture, and say what it holds."""
    from onnxdiff.commands.capture_steps import check_series_destination, write_series
    from onnxdiff.storage.schema import RunOptions
    from onnxdiff.storage.writing import check_destination, write_capture

    if model.kind in ("capture", "series", "log"):
        raise OnnxdiffError(f"{model.name} is a recorded run already. Name a model.")
    (check_series_destination if mode.steps else check_destination)(folder)
    inputs, options = plain(inputs), RunOptions(train=bool(mode.train), backward=bool(mode.backward))
    with open_sides({"a": model}, inputs, timeout=timeout, verbose=verbose, mode=mode) as (side,):
        if mode.steps:
            progress("Training, and capturing each step")
            write_series(side, folder, inputs, model=model.name, mode=mode)
            return f"Wrote {folder}: a series of {mode.steps + 1} captures, from the start and after each step."
        progress("Running and exporting the model")
        recorded = side.capture()
        progress("Auditing every call against ONNX Runtime")
        audits = side.audit()
        progress(f"Writing {folder}")
        write_capture(folder, recorded, audits, inputs, model=model.name, options=options)
    summary = f"Wrote {folder}. Calls: {len(audits)}."
    if live_only := sum(audit.result in ("opaque", "exporter") for audit in audits):
        summary += f" ONNX does not describe {live_only} of them, so those can be judged only in a live run."
    if mode.backward:
        summary += " Gradients, too, can be judged only in a live run."
    return summary
