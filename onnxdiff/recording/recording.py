"""Record one eager run of a model, and check that recording did not change it."""

import gc
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Capture, Remark
from onnxdiff.core.converter import Converter, Model
from onnxdiff.core.mode import NO_RECIPE, Recipe
from onnxdiff.core.program import Differentiate, Replay
from onnxdiff.core.text import listed
from onnxdiff.recording.autograd import Differentiator
from onnxdiff.recording.draws import clear_idle_draws
from onnxdiff.recording.export import exported_calls
from onnxdiff.recording.hidden_inputs import settle
from onnxdiff.recording.replay import Replayer
from onnxdiff.recording.runs import Runs
from onnxdiff.recording.store import StoredTensors
from onnxdiff.recording.tape import Step
from onnxdiff.reference.sampling import is_near


@dataclass(frozen=True)
class Recording:
    capture: Capture
    replay: Replay
    differentiate: Differentiate
    accessed: Sequence[str]
    """The value of each access, as `AccessListener` numbers them."""
    gradient_mode: Callable[[], AbstractContextManager[None]] = nullcontext
    """The one in which the model's forward pass was found to run."""

    @property
    def steps(self) -> Sequence[Step]:
        return cast(Replayer, self.replay).steps

    @property
    def tensors(self) -> StoredTensors:
        return cast(StoredTensors, self.capture.tensors)


def record(
    converter: Converter,
    model: Model,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    device: str,
    folder: Path,
    recipe: Recipe = NO_RECIPE,
    plain_run: Literal["before", "after", "none"] = "before",
    on_export: Callable[[Capture], None] = lambda capture: None,
    spent: Path | None = None,
    in_place: bool = False,
    only: Sequence[str] = (),
    raising: bool = False,
) -> Recording:
    """Run the model plainly and recorded, from the same state, and leave it and the inputs as they were.

    The caller holds `converter.prepare()` and `converter.running()`, for replays too. The tensors go into a file in
    `folder`, which must outlive the capture. The model's own exceptions pass through.

    A first run can build layers and fill caches, so the plain one comes first. For a model that has run it may come
    after `on_export` has started other work, and a capture that is not to be judged needs none. `spent` is the file
    of an earlier capture that nobody will read again. `in_place` leaves a large model's weights where they are. They
    must then stay as they are while the capture is read, and the recorded run comes first, since it sees writes coming.
    A model that is known to raise is recorded up to there with `raising`, and gets no plain run.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{uuid.uuid4().hex}.tensors"
    runs = Runs(converter, model, (tuple(args), dict(kwargs)), device, path, recipe, spent, in_place=in_place)
    plain, run = None, None
    if raising:
        plain_run, run = "none", runs.recorded(raising=True)
    elif plain_run != "before" or runs.holds_weights:
        run = runs.unprepared()
    if run is None:
        plain, run = runs.first(), runs.recorded()
    elif run.recorder.gave_addresses:
        # A kernel may tune itself at its first launch, with accesses that no later run makes.
        run = runs.recorded(raising=raising)
    if run.recorder.unknown_tensors:
        # One that outlives its run may be older than the run, as a global is. Then the next run meets it again.
        gc.collect()
        if survivors := [tensor for reference in run.recorder.unknown_tensors if (tensor := reference()) is not None]:
            run = runs.recorded(survivors, raising=raising)
    capture, tape = run.capture, run.tape
    for guess in run.recorder.guesses:
        settle(guess, tape)
    if run.recorder.guesses:
        runs.before.restore()
    clear_idle_draws(tape)
    calls = exported_calls(converter, tape, capture.environment, only)
    capture = _without_idle_constants(replace(capture, calls=calls), tape.arrays)
    on_export(capture)
    changes = () if plain_run == "none" else _changes(runs, plain or runs.first(), capture)
    if lost := runs.before.lost:
        message = f"The model changed {listed(lost, 3)} outside its framework's calls, before a copy was made."
        runs.remarks.append(Remark(f"{message} What it was before was not judged.", hides_results=True))
    capture = replace(capture, remarks=(*runs.remarks, *capture.remarks, *changes))
    steps = tuple(tape.steps)
    raised = run.recorder.raised if capture.failure else None
    replay = Replayer((*steps, raised.step) if raised and raised.step else steps)
    return Recording(capture, replay, Differentiator(converter, capture, steps), run.recorder.accessed, runs.mode)


def _changes(runs: Runs, plain: Mapping[str, np.ndarray], capture: Capture) -> tuple[Remark, ...]:
    recorded = {path: capture.tensors[value] for path, value in capture.outputs.items()}
    if (gap := _gap(plain, recorded)) is None:
        return ()
    if repeats := _gap(plain, runs.plain()) is None:
        why = "Plain runs agree, so they take a fast path that recording turns off. That path was not judged."
    else:
        why = "Two plain runs differ too: it draws from a generator of its own, or a kernel is nondeterministic."
    # What was judged is then not what the model returns.
    hides = repeats and (plain.keys() != recorded.keys() or not all(is_near(plain[x], recorded[x]) for x in plain))
    return (Remark(f"The recorded run differs from a plain run: {gap}. {why}", hides_results=hides),)


def _without_idle_constants(capture: Capture, stored: StoredTensors) -> Capture:
    used = {name for call in capture.calls for name in call.inputs}
    used |= {
        *capture.outputs.values(),
        *capture.state,
        *capture.state.values(),
        *(each.value for each in capture.readouts),
        *(capture.failure.call.inputs if capture.failure else ()),
    }
    values = {name: value for name, value in capture.values.items() if value.kind != "constant" or name in used}
    return replace(capture, values=values, tensors=stored.only(values))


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
