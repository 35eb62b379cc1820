"""Judge the optimizers' steps that two captures hold.

No optimizer can be given the other's gradients here, so the steps are compared at the elements whose gradients agree.
"""

import numpy as np

from onnxdiff.core.arrays import rms
from onnxdiff.core.capture import Update
from onnxdiff.core.converter import Setting
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.core.result import UPDATES, Result, doubted, observed
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.training.hyperparameters import differences_in_words
from onnxdiff.judge.training.stored_gradients import pieces
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import StepOutput, Trajectory
from onnxdiff.reference import formats, tolerances


def judge_stored_updates(models: ModelPair, *, faulty: bool) -> Result:
    """`faulty` says that an earlier finding already changes the gradients."""
    a, b = (models.sides[side].capture.update for side in SIDES)
    if not (a and b and a.weights and b.weights):
        return _doubt("a capture holds none")
    pairs = [x for x in models.weights if x.layout and x.a.piece.parameter in a.weights]
    pairs = [x for x in pairs if x.b.piece.parameter in b.weights]
    if not pairs:
        return _doubt("the two sides have no trained parameter in common")
    words = differences_in_words(_trajectory(a), _trajectory(b), (models.name("a"), models.name("b")))
    floor = tolerances.FAINT * max(rms(pieces(pair, a.gradients, b.gradients)[1]) for pair in pairs)
    gaps = {pair: found for pair in pairs if (found := _gap(pair, a, b, floor)) is not None}
    comparable = {pair: size for pair, (size, alike) in gaps.items() if alike}
    worst = max(comparable, key=comparable.__getitem__, default=None)
    if worst and comparable[worst] > (tolerances.UNRECORDED if words else tolerances.UPDATES_ALIKE):
        if not words and (faulty or a.earlier or b.earlier):
            return _doubt("they differ, and so may the states that the optimizers carry from earlier steps")
        message = " ".join(["The optimizers take other steps from the same gradients.", *words])
        fix = "Give both optimizers the same settings, parameters, clipping and schedule."
        evidence = f"The steps of {worst.a.piece.parameter} differ by {comparable[worst]:.2g} of their size."
        return observed(UPDATES, [Finding("definition", message, a.place, b.place, "step", fix=fix, evidence=evidence)])
    if any(size > tolerances.UNRECORDED for size, _ in gaps.values()):
        return _doubt("they differ, and so do the gradients that the optimizers were given")
    if words:
        return _doubt(f"they do not show what differs. {' '.join(words).removesuffix('.')}")
    return observed(UPDATES) if gaps else _doubt("no weight has a gradient")


def _doubt(why: str) -> Result:
    return doubted(UPDATES, Finding("unexplained", f"The optimizers' steps were not judged: {why}.", phase="step"))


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
    x, y = (new_a - old_a)[alike], (new_b - old_b)[alike]
    if not np.array_equal(np.isfinite(x), np.isfinite(y)):
        return np.inf, enough
    unit = formats.unit_of([a.weights[pair.a.piece.parameter], b.weights[pair.b.piece.parameter]])
    beyond = np.maximum(np.abs(x - y) - tolerances.WEIGHT * unit * np.abs(new_b[alike]), 0.0)
    return rms(beyond) / (max(rms(x), rms(y)) or 1.0), enough
