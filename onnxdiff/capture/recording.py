"""Record one eager run of a model, and check that recording did not change it."""

import gc
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.capture.autograd import Differentiate, Differentiator
from onnxdiff.capture.converter import Converter, Model
from onnxdiff.capture.export import exported_calls
from onnxdiff.capture.hidden import settle
from onnxdiff.capture.records import Capture, Remark
from onnxdiff.capture.replay import Replayer
from onnxdiff.capture.runs import Loss, Runs
from onnxdiff.capture.store import StoredTensors, same_bits
from onnxdiff.sides.side import Replay


@dataclass(frozen=True)
class Recording:
    capture: Capture
    replay: Replay
    differentiate: Differentiate


def record(
    converter: Converter,
    model: Model,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    device: str,
    folder: Path,
    loss: Loss | None = None,
) -> Recording:
    """Run the model plainly and then recorded, from the same state, and leave it and the inputs as they were.

    The caller holds `converter.prepare()` and `converter.running()`, for replays too. The tensors go into a file in
    `folder`, which must outlive the capture. The model's own exceptions pass through.
    """
    folder.mkdir(parents=True, exist_ok=True)
    runs = Runs(converter, model, (tuple(args), dict(kwargs)), device, folder / f"{uuid.uuid4().hex}.tensors", loss)
    plain = runs.first()
    run = runs.recorded()
    if run.recorder.strangers:
        # One that outlives its run may be older than the run, as a global is. Then the next run meets it again.
        gc.collect()
        if survivors := [tensor for reference in run.recorder.strangers if (tensor := reference()) is not None]:
            run = runs.recorded(survivors)
    capture, ledger = run.capture, run.ledger
    recorded = {path: ledger.arrays[value] for path, value in capture.outputs.items()}
    remarks = [*runs.remarks, *capture.remarks]
    if (gap := _gap(plain, recorded)) is not None:
        if _gap(plain, runs.plain()) is not None:
            why = "Two plain runs differ too: it draws from a generator of its own, or a kernel is nondeterministic."
        else:
            why = "Plain runs agree, so they take a fast path that recording turns off. That path was not judged."
        remarks.append(Remark(f"The recorded run differs from a plain run: {gap}. {why}"))
    for guess in run.recorder.guesses:
        settle(guess, ledger)
        runs.before.restore()
    calls = exported_calls(converter, ledger, capture.environment)
    capture = _without_idle_constants(replace(capture, calls=calls, remarks=tuple(remarks)), ledger.arrays)
    steps = tuple(ledger.steps)
    return Recording(capture, Replayer(steps), Differentiator(converter, capture, steps))


def _without_idle_constants(capture: Capture, stored: StoredTensors) -> Capture:
    used = {name for call in capture.calls for name in call.inputs}
    used |= {*capture.outputs.values(), *capture.state.values(), *(each.value for each in capture.readouts)}
    values = {name: value for name, value in capture.values.items() if value.kind != "constant" or name in used}
    tensors = StoredTensors(stored.path, {name: stored.slots[name] for name in values})
    return replace(capture, values=values, tensors=tensors)


def _gap(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> str | None:
    """How two runs' outputs differ, in words. None if they are equal bit for bit."""
    if first.keys() != second.keys() or any(first[path].shape != second[path].shape for path in first):
        return "the outputs have other shapes"
    differing = [path for path in first if not same_bits(first[path], second[path])]
    if not differing:
        return None
    with np.errstate(invalid="ignore"):
        gaps = [np.fmax.reduce(np.abs(first[path].astype(complex) - second[path]), axis=None) for path in differing]
    return f"the outputs are up to {max(gaps):.3g} apart"
