"""The pipeline of `capture`: record, audit, write. Its result is one note, which says what was written."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxdiff.commands.options import Finished, Request
from onnxdiff.core.capture import Update
from onnxdiff.core.draws import upstream_gradients
from onnxdiff.core.files import keep_permissions
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.steps import step_folder
from onnxdiff.storage.writing import write_capture
from onnxdiff.verify.gradients.capturing import with_gradients
from onnxdiff.verify.trials.stored import with_trials


def run(sides: Mapping[SideName, Side], request: Request) -> Finished:
    assert request.options.output is not None
    summary = (_write_series if request.mode.steps else _write_one)(sides["a"], request, request.options.output)
    return Finished(Result(notes=(Finding("unexplained", summary),)))


def _write_one(side: Side, request: Request, folder: Path) -> str:
    request.progress("Running and exporting the model")
    recorded = side.capture()
    request.progress("Auditing every call against ONNX Runtime")
    audits = side.audit()
    missing = ""
    if request.mode.backward:
        request.progress("Running the model's backward pass")
        try:
            recorded = with_gradients(side, recorded)
        except NotEvaluable as error:
            missing = f" It holds no gradients: {error}."
    if request.options.trials:
        request.progress("Running the model on other inputs")
        recorded = with_trials(side, recorded, request.inputs)
    request.progress(f"Writing {folder}")
    options = RunOptions(train=bool(request.mode.train), backward=bool(request.mode.backward))
    write_capture(folder, recorded, audits, request.inputs, model=request.names[0], options=options)
    summary = f"Wrote {folder}. Calls: {len(audits)}."
    if live_only := sum(not audit.confirms_fragment for audit in audits):
        summary += f" ONNX does not describe {live_only} of them, so those can be judged only in a live run."
    return summary + missing


def _write_series(side: Side, request: Request, folder: Path) -> str:
    request.progress("Training, and capturing each step")
    target = folder.resolve()
    with scratch_folder(target.parent) as scratch:
        job = partial(_capture_steps, Path(scratch, "new"), request.inputs, request.names[0], request.mode)
        try:
            side.perform(job, "training the model")
        except NotEvaluable as error:
            raise OnnxdiffError(f"Cannot take the steps: {error}.") from error
        keep_permissions(target, Path(scratch, "new"))
        Path(scratch, "new").replace(target)
    return f"Wrote {folder}: a series of {request.mode.steps + 1} captures, from the start and after each step."


def _capture_steps(folder: Path, inputs: Inputs, model: str, mode: Mode, side: LocalSide) -> None:
    def store(step: int) -> None:
        made, options = side.capture() if step else first, RunOptions(train=bool(mode.train), step=step, update=step)
        audits = side.audit()
        if step < mode.steps:
            taken = trajectory.steps[step]
            settings = {meaning: (each.name, each.value) for meaning, each in taken.settings.items()}
            update = Update(trajectory.optimizer, settings, taken.gradients, taken.weights)
            made = replace(with_gradients(side, made), update=update)
        write_capture(step_folder(folder, step), made, audits, inputs, model=model, options=options)

    first = side.capture()
    trajectory = side.trainer.train(mode.steps, upstream_gradients(first), {})
    side.trainer.walk(mode.steps, upstream_gradients(first), store)
