"""Extend the judgement of the forward pass by the phases that the run asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Finding, RegionResult, SideName, StepResult, TrainingErrors
from onnxdiff.judge.consolidation import distinct
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.model_pair import SIDES, ModelPair
from onnxdiff.judge.training.backward import judge_backward
from onnxdiff.judge.training.groups import GradientContext
from onnxdiff.judge.training.model_gradients import drift_by_region, judge_whole, run_whole, upstream_gradients
from onnxdiff.judge.training.modes import with_mode_named
from onnxdiff.judge.training.outcome import PhaseResult
from onnxdiff.judge.training.second_order import without_repeats
from onnxdiff.judge.training.state import judge_state
from onnxdiff.judge.training.steps import judge_steps
from onnxdiff.match.outputs import OutputPair
from onnxdiff.sides.side import Side

_NOT_LIVE = "only its framework can take it, and a side is not live"


def judge_training(
    models: ModelPair,
    forward: Judgement,
    sides: Mapping[SideName, Side],
    outputs: Sequence[OutputPair],
    mode: Mode,
    progress: Callable[[str], None],
) -> tuple[Judgement, tuple[StepResult, ...]]:
    states, later = forward.states, PhaseResult()
    steps: list[StepResult] = []
    errors = TrainingErrors()
    live = all(models.sides[side].replay for side in SIDES)
    if mode.differentiates and not live:
        unjudged = [r.index for r in models.regions if r.index in states.agreeing and not r.is_input]
        later = PhaseResult(unjudged=dict.fromkeys(unjudged, f"its gradient: {_NOT_LIVE}"), in_doubt=True)
    elif mode.differentiates:
        upstream = upstream_gradients(models, outputs)
        context = GradientContext(models, forward.setup, {side: sides[side].differentiate for side in SIDES})
        later = judge_backward(context, states, progress)
        progress("Running both models' backward pass")
        whole = run_whole(models, sides, upstream)
        errors = TrainingErrors(later.excess, drift_by_region(models, whole))
        if not (forward.findings or later.findings or states.ignored):
            so_far = replace(later, unjudged=states.unjudged | later.unjudged)
            later.add(judge_whole(models, sides, upstream, whole, so_far))
        if mode.steps:
            faulty = bool(forward.findings or later.findings or states.ignored)
            stepping, steps = judge_steps(models, sides, mode.steps, upstream, progress, faulty=faulty)
            later.add(stepping)
            errors = replace(errors, update_excess=tuple(stepping.excess.values()))
    if mode.train:
        progress("Judging the running statistics")
        settled = {*states.faults, *states.ignored, *(f.region for f in later.findings if f.region is not None)}
        later.add(judge_state(models, forward.setup, settled))
    findings = [*(with_mode_named(models, finding) for finding in forward.findings), *distinct(later.findings)]
    findings, repeats = without_repeats(models, findings)
    regions = list(forward.regions)
    for index, reason in later.unjudged.items():
        if regions[index].result == "rounding":
            regions[index] = _unjudged(regions[index], reason)
    for finding in later.findings:
        if finding.region is not None:
            regions[finding.region] = replace(regions[finding.region], result=finding.cause, reason=None)
    for index, reason in repeats.items():
        regions[index] = _unjudged(regions[index], reason)
    judgement = replace(
        forward,
        findings=tuple(findings),
        notes=(*_not_superseded(forward.notes, later.findings), *later.notes),
        regions=tuple(regions),
        in_doubt=forward.in_doubt or later.in_doubt,
        training=errors,
    )
    return judgement, tuple(steps)


def _unjudged(region: RegionResult, reason: str) -> RegionResult:
    return replace(region, result="not judged", reason=reason)


def _not_superseded(notes: Sequence[Finding], findings: Sequence[Finding]) -> list[Finding]:
    """A difference that the outputs do not show has a note, until a later phase shows it."""
    shown = {finding.region for finding in findings if finding.region is not None}
    return [note for note in notes if note.region not in shown or note.cause not in ("definition", "weights")]
