"""Claims about the optimizers' steps that two captures hold.

No optimizer can be given the other's gradients here, so the steps are compared at the elements whose gradients agree.
"""

from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import rms
from onnxdiff.core.capture import Update
from onnxdiff.core.claims import UPDATES, Agrees, Claim, Differs, Unknown
from onnxdiff.core.converter import Setting
from onnxdiff.core.report import SIDES
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import StepOutput, Trajectory
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.gradients.comparison import pieces
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.comparison import storing_error, update_gap
from onnxdiff.verify.updates.settings import OptimizersDiffer, algorithm, differing_settings


@dataclass(frozen=True, eq=False)
class StoredStepsDiffer(OptimizersDiffer):
    worst: tuple[str, float] | None
    """The parameter whose steps are furthest apart, and their gap. None where only the settings differ."""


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
    # Clipping is left out: torch's is done in the loop.
    settings = [each for each in differing_settings(own, other, {"": ""}) if each.meaning != "clipping"]
    stated = bool(settings) or algorithm(own) != algorithm(other)
    floor = tolerances.FAINT * max(rms(pieces(pair, a.gradients, b.gradients)[1]) for pair in pairs)
    gaps = {pair: found for pair in pairs if (found := _gap(pair, a, b, floor)) is not None}
    comparable = {pair: size for pair, (size, alike) in gaps.items() if alike}
    worst = max(comparable, key=comparable.__getitem__, default=None)
    if worst and comparable[worst] > (tolerances.UNRECORDED if stated else tolerances.UPDATES_ALIKE):
        if not stated and (faulty or a.earlier or b.earlier):
            return _doubt("they differ, and so may the states that the optimizers carry from earlier steps")
        witness = StoredStepsDiffer(models, own, other, settings, (worst.a.piece.parameter, comparable[worst]))
        return claimed(Claim((UPDATES,), Differs(witness), "step"))
    if any(size > tolerances.UNRECORDED for size, _ in gaps.values()):
        return _doubt("they differ, and so do the gradients that the optimizers were given")
    if stated:
        witness = StoredStepsDiffer(models, own, other, settings, None)
        return claimed(
            Claim((UPDATES,), Unknown("the settings differ, and these steps do not show it", witness), "step")
        )
    if not gaps:
        return _doubt("no weight has a gradient")
    return claimed(Claim((UPDATES,), Agrees("equal gradients gave equal steps"), "step"))


def _doubt(why: str) -> Result:
    return unknown(UPDATES, f"The optimizers' steps were not judged: {why}.", "step")


def _trajectory(update: Update) -> Trajectory:
    settings = {meaning: Setting(*each) for meaning, each in update.settings.items()}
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
