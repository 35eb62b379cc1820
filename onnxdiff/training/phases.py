"""Extend the judgement of the forward pass by the phases that the run asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxdiff.judge.bench import SIDES, Bench
from onnxdiff.judge.consolidation import distinct
from onnxdiff.judge.forward import Judgement
from onnxdiff.match.outputs import OutputPair
from onnxdiff.report.model import Finding, RegionResult, SideName, StepResult, TrainingErrors
from onnxdiff.sides.mode import Mode
from onnxdiff.sides.side import Side
from onnxdiff.training.backward import judge_backward
from onnxdiff.training.groups import Workshop
from onnxdiff.training.modes import with_mode_named
from onnxdiff.training.outcome import PhaseResult
from onnxdiff.training.second_order import without_echoes
from onnxdiff.training.state import judge_state
from onnxdiff.training.steps import judge_steps
from onnxdiff.training.whole import drift_by_region, judge_whole, run_whole, upstream_gradients

_NOT_LIVE = "only its framework can take it, and a side is not live"


def judge_training(
    bench: Bench,
    forward: Judgement,
    sides: Mapping[SideName, Side],
    outputs: Sequence[OutputPair],
    mode: Mode,
    progress: Callable[[str], None],
) -> tuple[Judgement, tuple[StepResult, ...]]:
    rulings, later = forward.rulings, PhaseResult()
    steps: list[StepResult] = []
    errors = TrainingErrors()
    live = all(bench.sides[side].replay for side in SIDES)
    if mode.differentiates and not live:
        unjudged = [r.index for r in bench.regions if r.index in rulings.agreeing and not r.is_input]
        later = PhaseResult(unjudged=dict.fromkeys(unjudged, f"its gradient: {_NOT_LIVE}"), in_doubt=True)
    elif mode.differentiates:
        upstream = upstream_gradients(bench, outputs)
        shop = Workshop(bench, forward.setup, {side: sides[side].differentiate for side in SIDES})
        later = judge_backward(shop, rulings, progress)
        progress("Running both models' backward pass")
        whole = run_whole(bench, sides, upstream)
        errors = TrainingErrors(later.excess, drift_by_region(bench, whole))
        if not (forward.findings or later.findings or rulings.ignored):
            so_far = replace(later, unjudged=rulings.unjudged | later.unjudged)
            later.add(judge_whole(bench, sides, upstream, whole, so_far))
        if mode.steps:
            faulty = bool(forward.findings or later.findings or rulings.ignored)
            stepping, steps = judge_steps(bench, sides, mode.steps, upstream, progress, faulty=faulty)
            later.add(stepping)
            errors = replace(errors, update_excess=tuple(stepping.excess.values()))
    if mode.train:
        progress("Judging the running statistics")
        settled = {*rulings.faults, *rulings.ignored, *(f.region for f in later.findings if f.region is not None)}
        later.add(judge_state(bench, forward.setup, settled))
    findings = [*(with_mode_named(bench, finding) for finding in forward.findings), *distinct(later.findings)]
    findings, echoes = without_echoes(bench, findings)
    regions = list(forward.regions)
    for index, reason in later.unjudged.items():
        if regions[index].result == "rounding":
            regions[index] = _unjudged(regions[index], reason)
    for finding in later.findings:
        if finding.region is not None:
            regions[finding.region] = replace(regions[finding.region], result=finding.cause, reason=None)
    for index, reason in echoes.items():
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
