"""Judge the optimizers' steps, and then tell how the two models drift apart when both train freely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.claims import UPDATES, Agrees, Claim, Differs, Status
from onnxdiff.core.draws import perturbed
from onnxdiff.core.report import Finding, SideName, StepResult
from onnxdiff.core.result import Result
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.trainer import Arrays, Trajectory, stored
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import Side, both
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.following import UpdateMismatch, Updates
from onnxdiff.verify.updates.settings import OptimizersDiffer, changes_for, differing_settings


@dataclass(frozen=True, eq=False)
class StepsDiffer(OptimizersDiffer):
    updates: Updates
    misses: Sequence[UpdateMismatch]
    """Empty where each step is within its bound, as a weight decay is at a fine-tuning rate."""
    excess: float

    @property
    def size(self) -> float | None:
        return self.excess if self.misses else None


def verify_steps(
    models: ModelPair,
    sides: Mapping[SideName, Side],
    count: int,
    upstream: Mapping[SideName, Arrays],
    folder: Path,
    *,
    faulty: bool,
) -> Result:
    """`faulty` says that an earlier difference already changes the gradients. `folder` must outlast the diagnosis."""
    a, b = both(lambda: sides["a"].train(count, upstream["a"], {}), lambda: sides["b"].train(count, upstream["b"], {}))
    updates = Updates(models, sides["a"], b, folder)
    if not updates.names:
        raise NotEvaluable("the two sides have no trained parameter in common")
    misses, excess = updates.weigh(updates.plain)
    settings = differing_settings(updates.plain, b, updates.partners)
    status = _status(StepsDiffer(models, updates.plain, b, settings, updates, misses, max(excess)))
    result = Result((Claim((UPDATES,), status, "step"),), errors={"update excess": dict(enumerate(excess))})

    drifts = [_drift(x.weights, theirs, updates.names) for x, theirs in zip(a.steps, updates.weights[1:], strict=True)]
    unit = formats.unit_of(b.steps[0].weights.values())
    rounding: list[bool | None] = [drift <= tolerances.GRADIENT_SCREEN * unit for drift in drifts]
    if any(region.is_random for region in models.regions):
        rounding = [None] * count
    elif not (faulty or result.differs or all(rounding)):
        spread = _spread(models, sides["b"], b, upstream["b"], folder)
        rounding = [x or drift <= tolerances.SPREAD * y for x, drift, y in zip(rounding, drifts, spread, strict=True)]
        if not all(rounding):
            result += Result(notes=(_DRIFT_NOTE,))
    rows = zip(a.steps, b.steps, drifts, rounding, strict=True)
    steps = (StepResult(index, x.loss, y.loss, drift, only) for index, (x, y, drift, only) in enumerate(rows, 1))
    return result + Result(steps=tuple(steps))


def _status(witness: StepsDiffer) -> Status:
    """Steps within their bounds still differ if the other side's settings bring the weights much closer."""
    if witness.misses:
        return Differs(witness)
    settings = [each for each in witness.settings if each.corrected is not None]
    if not settings:
        return Agrees("equal weights and gradients give equal steps")
    witness, updates = replace(witness, settings=settings), witness.updates
    if updates.residual(updates.follow(changes_for(settings))) * tolerances.HELPS < updates.residual(witness.a):
        return Differs(witness)
    return Agrees("these steps do not show the other settings", witness)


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
        start[name] = perturbed(weight, step * real(weight), seed)
    again = b.train(len(trajectory.steps), upstream, stored(start, folder))
    return [_drift(x.weights, y.weights, names) for x, y in zip(again.steps, trajectory.steps, strict=True)]
