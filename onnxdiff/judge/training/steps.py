"""Judge the optimizers' steps, and then tell how the two models drift apart when both train freely."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from onnxdiff.core.report import SIDES, Finding, SideName, StepResult
from onnxdiff.core.result import UPDATES, Result, doubted, observed
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.random_inputs import seeded
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.training.hyperparameters import faint_difference, step_finding
from onnxdiff.judge.training.updates import Updates
from onnxdiff.recording.trainer import Arrays, Trajectory, stored
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import Side, both


def judge_steps(
    models: ModelPair,
    sides: Mapping[SideName, Side],
    count: int,
    upstream: Mapping[SideName, Arrays],
    progress: Callable[[str], None],
    *,
    faulty: bool,
) -> Result:
    """`faulty` says that an earlier finding already changes the gradients."""
    findings, notes = list[Finding](), list[Finding]()
    with tempfile.TemporaryDirectory(prefix="onnxdiff-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            progress("Training both models")
            a, b = both(
                lambda: sides["a"].train(count, upstream["a"], {}), lambda: sides["b"].train(count, upstream["b"], {})
            )
            progress("Judging the optimizers' steps")
            updates = Updates(models, sides["a"], b, folder)
            if not updates.names:
                raise NotEvaluable("the two sides have no trained parameter in common")
            misses, excess = updates.weigh(updates.plain)
            if misses:
                findings.append(step_finding(models, updates, b, misses))
            elif faint := faint_difference(models, updates, b):
                (findings if faint.verified else notes).append(faint)
            drifts = [
                _drift(step.weights, weights, updates.names)
                for step, weights in zip(a.steps, updates.weights[1:], strict=True)
            ]
            unit = formats.unit_of(b.steps[0].weights.values())
            rounding: list[bool | None] = [drift <= tolerances.GRADIENT_SCREEN * unit for drift in drifts]
            if any(call.random for side in SIDES for call in models.graphs[side].calls):
                rounding = [None] * count
            elif not (faulty or findings or all(rounding)):
                spread = _spread(models, sides["b"], b, upstream["b"], folder)
                rounding = [
                    x or drift <= tolerances.SPREAD * y for x, drift, y in zip(rounding, drifts, spread, strict=True)
                ]
                notes += [] if all(rounding) else [_DRIFT_NOTE]
        except NotEvaluable as error:
            return doubted(UPDATES, Finding("unexplained", f"The steps were not judged: {error}.", phase="step"))
    rows = zip(a.steps, b.steps, drifts, rounding, strict=True)
    steps = tuple(StepResult(index, x.loss, y.loss, drift, only) for index, (x, y, drift, only) in enumerate(rows, 1))
    errors = {"update excess": dict(enumerate(excess))}
    return observed(UPDATES, findings) + Result(notes=tuple(notes), steps=steps, errors=errors)


_DRIFT_NOTE = Finding(
    "unexplained",
    "The free-running weights drift further apart than a rounding error in the starting weights moves them, though "
    "gradients and updates agree on equal input. A value may have crossed a kink, or a later step takes other calls.",
    phase="step",
)


def _drift(first: Arrays, second: Arrays, names: list[str]) -> float:
    apart, size = 0.0, 0.0
    with np.errstate(all="ignore"):
        for name in names:
            x, y = first[name].astype(np.float64).ravel(), second[name].astype(np.float64).ravel()
            apart, size = apart + float(np.vdot(x - y, x - y)), size + float(np.vdot(y, y))
    return float(np.sqrt(apart / size)) if size else float(bool(apart))


def _spread(models: ModelPair, b: Side, trajectory: Trajectory, upstream: Arrays, folder: Path) -> list[float]:
    """How far B drifts from itself, from weights that are off by a few units."""
    names, tensors = list(trajectory.steps[0].weights), models.sides["b"].capture.tensors
    start = {}
    for seed, name in enumerate(names):
        weight = tensors[name]
        step = tolerances.WEIGHT / 2 * formats.unit_of([weight])
        start[name] = np.asarray(weight + weight * step * seeded(seed, weight.shape), weight.dtype)
    again = b.train(len(trajectory.steps), upstream, stored(start, folder))
    return [_drift(x.weights, y.weights, names) for x, y in zip(again.steps, trajectory.steps, strict=True)]
