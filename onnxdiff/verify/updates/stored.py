"""Claims about the optimizers' steps that two captures hold.

No optimizer can be given the other's gradients here, so the steps are compared at the elements whose gradients agree.
Where too few do, each side's step is held against its optimizer's formula.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import rms
from onnxdiff.core.capture import Update
from onnxdiff.core.claims import UPDATES, Agrees, Claim, Differs, Status, Unknown
from onnxdiff.core.converter import Setting
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import StepOutput, Trajectory
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.gradients.comparison import pieces
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.comparison import storing_error, update_gap
from onnxdiff.verify.updates.formulas import formula_gap
from onnxdiff.verify.updates.settings import OptimizersDiffer, SettingDifference, algorithm, differing_settings


@dataclass(frozen=True, eq=False)
class StoredStepsDiffer(OptimizersDiffer):
    worst: tuple[str, float] | None
    """The parameter whose steps are furthest apart, and their gap. None where only the settings differ."""
    off_formula: SideName | None = None
    """The side whose step alone is not what its optimizer's formula gives."""


def verify_stored_steps(models: ModelPair, *, faulty: bool) -> Result:
    """`faulty` says that an earlier difference already changes the gradients."""
    a, b = (models.sides[side].capture.update for side in SIDES)
    if not (a and b and a.weights and b.weights):
        return _doubt("a capture holds none")
    pairs = [x for x in models.weights if x.layout and x.a.piece.parameter in a.weights]
    pairs = [x for x in pairs if x.b.piece.parameter in b.weights]
    if not pairs:
        return _doubt("the two sides have no trained parameter in common")
    own, other = _trajectory(a), _trajectory(b)
    grouped = a.groups is not None and b.groups is not None
    partners = {x.a.piece.parameter: x.b.piece.parameter for x in pairs} if grouped else {"": ""}
    # Clipping is judged with the gradients that the optimizers are given.
    settings = [each for each in differing_settings(own, other, partners) if each.meaning != "clipping"]
    settings = [each for each in settings if not _negligible(each)]
    stated = bool(settings) or algorithm(own) != algorithm(other)
    witness = StoredStepsDiffer(models, own, other, settings, None)
    floor = tolerances.FAINT * max(rms(pieces(pair, a.gradients, b.gradients)[1]) for pair in pairs)
    gaps = {pair: found for pair in pairs if (found := _gap(pair, a, b, floor)) is not None}
    comparable = {pair: size for pair, (size, alike) in gaps.items() if alike}
    worst = max(comparable, key=comparable.__getitem__, default=None)
    apart = bool(worst and comparable[worst] > (tolerances.UNRECORDED if stated else tolerances.UPDATES_ALIKE))
    if worst and apart and (stated or not (faulty or a.earlier or b.earlier)):
        return _claim(Differs(replace(witness, worst=(worst.a.piece.parameter, comparable[worst]))))
    # RMSProp's epsilon lies under the root in Paddle, so another number may well stand for the same.
    plain = [x for x in settings if x.a and x.b and (algorithm(own), x.meaning) != ("rmsprop", "epsilon")]
    if grouped and plain:
        return _claim(Differs(witness))
    if stated:
        return _claim(Unknown("the settings differ, and these steps do not show it", witness))
    if apart or any(size > tolerances.UNRECORDED for size, _ in gaps.values()):
        return _by_formula(witness, a, b)
    if not gaps:
        return _doubt("no weight has a gradient")
    return _claim(Agrees("equal gradients gave equal steps"))


def _by_formula(witness: StoredStepsDiffer, a: Update, b: Update) -> Result:
    """For equal settings, where the gradients of this step or of earlier ones differ."""
    x, y = (formula_gap(each, algorithm(witness.a)) for each in (a, b))
    if x and y and min(x[1], y[1]) <= tolerances.UNRECORDED:
        side, worst = max(zip(SIDES, (x, y), strict=True), key=lambda entry: entry[1][1])
        if worst[1] <= tolerances.UNRECORDED:
            return _claim(Agrees("both steps follow one formula, with the same settings"))
        if worst[1] > tolerances.UPDATES_ALIKE:
            return _claim(Differs(replace(witness, worst=worst, off_formula=side)))
    return _doubt("they differ, and so may their gradients or the states that the optimizers carry from earlier steps")


def _negligible(setting: SettingDifference) -> bool:
    rates = [each.value for each in setting if each and setting.meaning == "learning_rate"]
    return len(rates) == 2 and math.isclose(*rates, rel_tol=tolerances.SCHEDULED, abs_tol=tolerances.NO_RATE)


def _claim(status: Status) -> Result:
    return claimed(Claim((UPDATES,), status, "step"))


def _doubt(why: str) -> Result:
    return unknown(UPDATES, f"The optimizers' steps were not judged: {why}.", "step")


def _trajectory(update: Update) -> Trajectory:
    settings = {
        meaning: Setting(*each, (update.groups or {}).get(meaning, {})) for meaning, each in update.settings.items()
    }
    return Trajectory((StepOutput(0.0, {}, {}, settings),), update.place)


def _gap(pair: WeightPair, a: Update, b: Update, floor: float) -> tuple[float, bool] | None:
    """Relative to the step, beyond what storing a weight rounds; and whether it was measured on equal gradients."""
    (given_a, given_b), (old_a, old_b) = pieces(pair, a.gradients, b.gradients), pieces(pair, a.before, b.before)
    new_a, new_b = pieces(pair, a.weights, b.weights)
    alike = np.abs(given_a - given_b) <= tolerances.VISIBLE * np.abs(given_b)
    if not (enough := bool(alike.mean() > tolerances.MOSTLY)):
        if max(rms(given_a), rms(given_b)) < tolerances.VISIBLE * floor:
            return None  # Before a normalisation a bias's gradient is pure rounding, which Adam scales up.
        alike = np.ones_like(alike)
    unit = formats.unit_of([a.weights[pair.a.piece.parameter], b.weights[pair.b.piece.parameter]])
    return update_gap((new_a - old_a)[alike], (new_b - old_b)[alike], storing_error(new_b[alike], unit)), enough
