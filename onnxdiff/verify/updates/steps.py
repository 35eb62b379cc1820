"""Judge the optimizers' steps, and then tell how the two models drift apart when both train freely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxdiff.core.claims import UPDATES, Agrees, Claim, Differs, Status
from onnxdiff.core.report import SideName, StepResult
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.trainer import Arrays, Trajectory
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import Side, both
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.ahead import other_clipping, with_schedules
from onnxdiff.verify.updates.following import UpdateMismatch, Updates
from onnxdiff.verify.updates.later import LATER_PASSES, nudged, verify_later_passes
from onnxdiff.verify.updates.settings import OptimizersDiffer, SettingDifference, changes_for, differing_settings


@dataclass(frozen=True, eq=False)
class StepsDiffer(OptimizersDiffer):
    updates: Updates
    misses: Sequence[UpdateMismatch]
    """Empty where each step is within its bound, as a weight decay is at a fine-tuning rate."""
    excess: float
    helps: bool = False
    """With no misses: the other side's settings still bring the weights much closer."""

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
    updates = Updates(models, sides, b, folder)
    if not updates.names:
        raise NotEvaluable("the two sides have no trained parameter in common")
    misses, excess = updates.weigh(updates.plain)
    settings = [x for x in differing_settings(updates.plain, b, updates.partners) if x.meaning != "clipping"]
    settings = with_schedules(updates, b, settings, shown=bool(misses)) + other_clipping(models, updates, b, folder)
    status = _status(StepsDiffer(models, updates.plain, b, settings, updates, misses, max(excess)))
    result = Result((Claim((UPDATES,), status, "step"),), errors={"update excess": dict(enumerate(excess))})
    if count > 1 and not (faulty or result.differs):
        result += claimed(
            Claim((LATER_PASSES,), attempt(verify_later_passes, models, updates, upstream, folder), "step")
        )

    drifts = [_drift(x.weights, theirs, updates.names) for x, theirs in zip(a.steps, updates.weights[1:], strict=True)]
    unit = formats.unit_of(b.steps[0].weights.values())
    rounding: list[bool | None] = [drift <= tolerances.GRADIENT_SCREEN * unit for drift in drifts]
    if any(region.is_random for region in models.regions):
        rounding = [None] * count
    elif not (faulty or result.differs or all(rounding)):
        spread = _spread(models, sides["b"], b, upstream["b"], folder)
        rounding = [x or drift <= tolerances.SPREAD * y for x, drift, y in zip(rounding, drifts, spread, strict=True)]
        if not all(rounding):
            result += unknown(LATER_PASSES, _DRIFT, "step")
    rows = zip(a.steps, b.steps, drifts, rounding, strict=True)
    steps = (StepResult(index, x.loss, y.loss, drift, only) for index, (x, y, drift, only) in enumerate(rows, 1))
    return result + Result(steps=tuple(steps))


def _status(witness: StepsDiffer) -> Status:
    """A setting that differs shows sooner or later, also where these steps are within their bounds."""
    if witness.misses:
        return Differs(witness)
    updates = witness.updates
    settings = [each for each in witness.settings if _counts(updates, each)]
    if not settings:
        return Agrees("equal weights and gradients give equal steps")
    changes = changes_for(settings)
    helps = bool(changes) and updates.residual(updates.follow(changes)) * tolerances.HELPS < updates.residual(witness.a)
    if helps or any(each.scheduled or each.norms or (each.a and each.b) for each in settings):
        return Differs(replace(witness, settings=settings, helps=helps))
    return Agrees("only one side states a setting, and it changes no step", replace(witness, settings=settings))


def _counts(updates: Updates, setting: SettingDifference) -> bool:
    """Where B's value would make the steps differ, the two sides only state one thing in two ways."""
    if setting.corrected is None:
        return setting.scheduled or bool(setting.norms)
    return not updates.misses(updates.follow(changes_for([setting])))


_DRIFT = (
    "The free-running weights drift further apart than a rounding error in the starting weights moves them, though "
    "gradients and updates agree on equal input. A value may have crossed a kink."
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
    again = b.train(len(trajectory.steps), upstream, nudged({name: tensors[name] for name in names}, folder))
    return [_drift(x.weights, y.weights, names) for x, y in zip(again.steps, trajectory.steps, strict=True)]
