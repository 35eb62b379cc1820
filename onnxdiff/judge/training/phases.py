"""Extend the result of the forward pass by the phases that the run asks for."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from onnxdiff.core.mode import Mode
from onnxdiff.core.report import SideName
from onnxdiff.core.result import GRADIENTS, Result, observed
from onnxdiff.judge.consolidation import distinct
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.training.backward import judge_backward
from onnxdiff.judge.training.groups import GradientContext
from onnxdiff.judge.training.model_gradients import (
    drift_by_region,
    gradient_doubt,
    judge_model_gradients,
    paired_upstream,
)
from onnxdiff.judge.training.modes import with_mode_named
from onnxdiff.judge.training.own_pass import own_pass
from onnxdiff.judge.training.second_order import without_repeats
from onnxdiff.judge.training.state import judge_state
from onnxdiff.judge.training.steps import judge_steps
from onnxdiff.judge.training.stored_gradients import judge_stored_gradients
from onnxdiff.judge.training.stored_updates import judge_stored_updates
from onnxdiff.sides.side import Side


def judge_training(
    models: ModelPair,
    forward: Judgement,
    sides: Mapping[SideName, Side],
    mode: Mode,
    selection: Selection,
    progress: Callable[[str], None],
) -> Result:
    states, later = forward.states, Result()
    first = replace(forward.result, findings=tuple(with_mode_named(models, x) for x in forward.result.findings))
    if mode.differentiates and all(side.capture.gradients is not None for side in models.sides.values()):
        later = judge_stored_gradients(models, first, selection)
        if mode.steps:
            later += judge_stored_updates(models, faulty=bool(first.findings or later.findings))
    elif mode.differentiates:
        upstream = paired_upstream(models)
        progress("Running both models' backward pass")
        context = GradientContext(models, forward.setup)
        own = own_pass(context, first, sides, upstream)
        whole = own.whole
        later = judge_backward(context, states, own, progress) + Result(notes=own.notes)
        later += Result(observed(GRADIENTS, later.findings, gradient_doubt(models, whole, later)).observations)
        later += judge_model_gradients(models, upstream, whole, first + later, selection)
        later += Result(errors={"gradient drift": drift_by_region(models, whole)})
        if mode.steps:
            faulty = bool(first.findings or later.findings or states.ignored)
            later += judge_steps(models, sides, mode.steps, upstream, progress, faulty=faulty)
    if mode.train or any(side.capture.state for side in models.sides.values()):
        progress("Judging the buffers")
        settled = {*states.faults, *states.ignored, *(f.region for f in later.findings if f.region is not None)}
        later += judge_state(models, forward.setup, settled, selection, train=mode.train)

    # A difference that the outputs do not show has a note, until a later phase shows it.
    shown = {finding.region for finding in later.findings if finding.region is not None}
    notes = (note for note in first.notes if note.region not in shown or note.cause not in ("definition", "weights"))
    result = replace(first, notes=tuple(notes)) + later
    findings, repeats = without_repeats(models, [*first.findings, *distinct(later.findings)])
    regions = (
        replace(region, result="not judged", reason=repeats[index]) if index in repeats else region
        for index, region in enumerate(result.regions)
    )
    return replace(result, findings=tuple(findings), regions=tuple(regions))
