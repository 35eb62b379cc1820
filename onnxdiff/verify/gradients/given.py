"""Judge the gradients that two loops give their optimizers: accumulated, reduced, unscaled and clipped.

1. If they are equal, the loops agree, unless their clipping would make other gradients differ.
2. If not, the loops are at fault where the backward passes gave equal gradients, or one loop cleared none.
3. Where those passes differ, as by dropout, the loops still agree if they multiply them by one factor.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Accumulation, Capture, Update
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Status, Unknown, Witness
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Both, Finding, SideName
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.gradients.comparison import gradient_gaps, gradient_limit, pieces
from onnxdiff.verify.gradients.scales import nearest_factor
from onnxdiff.verify.model_pair import ModelPair

GIVEN = Observable("gradient", "the gradients that the optimizer is given")
_INCOMPLETE = "a run lacks them, or some of the calls that it accumulates"


@dataclass(frozen=True)
class Passage:
    """What one loop makes of its backward passes' gradients."""

    update: Update
    factor: float
    """From the accumulated gradients to the optimizer's, leaving out clipping by the global norm."""
    misfit: float
    weight: str
    """That which the factor fits worst."""

    @property
    def pressure(self) -> float | None:
        """The gradients' norm as a multiple of the clipping's limit."""
        clipping = self.update.clipping
        return clipping.norm / clipping.limit if clipping and clipping.norm is not None else None


@dataclass(frozen=True, eq=False)
class GivenDiffer(Witness, Both[Passage]):
    models: ModelPair
    a: Passage
    b: Passage
    gap: float
    limit: float

    @cached_property
    def fault(self) -> str:
        a, b = (each.update for each in self)
        limits = [f"{x.clipping.by} {x.clipping.limit:.4g}" if x.clipping else "none" for x in (a, b)]
        parts = [f"{side} keeps old gradients" for side in SIDES if self[side].update.stale and a.stale != b.stale]
        if limits[0] != limits[1]:
            parts.append(f"clipping {limits[0]} against {limits[1]}")
        return ", ".join(parts) or "other gradients for the optimizer"

    def near(self, x: float, y: float) -> bool:
        return abs(x - y) <= self.limit * abs(y)


def verify_given(models: ModelPair, so_far: Result) -> Result:
    """No claim unless both sides hold an update."""
    a, b = (_with_accumulation(models.sides[side].capture) for side in SIDES)
    if not (a and b and a.accumulation and b.accumulation):
        return Result()
    pairs = [x for x in models.weights if x.layout]
    pairs = [x for x in pairs if x.a.piece.parameter in a.gradients or x.b.piece.parameter in b.gradients]
    if not (pairs and a.gradients and b.gradients):
        return _doubt(_INCOMPLETE)

    def gap(x: Arrays, y: Arrays) -> float:
        return max(gradient_gaps(pairs, lambda pair: pieces(pair, x, y)).values())

    captures = [models.sides[side].capture for side in SIDES]
    limit = max(tolerances.UNRECORDED, gradient_limit(x for each in captures for x in (each.gradients or {}).values()))
    witness = GivenDiffer(models, passage(a), passage(b), gap(a.gradients, b.gradients), limit)
    whole = all(len(x.scales) == update.calls * x.replicas for update in (a, b) if (x := update.accumulation))
    entering = gap(a.accumulation.gradients, b.accumulation.gradients) if whole else np.inf
    status = _status(witness, entering)
    if isinstance(status, Unknown) and not (status.witness or so_far.differs):
        return _doubt(status.reason)
    return claimed(Claim((GIVEN,), status, "backward"))


def _with_accumulation(capture: Capture) -> Update | None:
    """A capture that is compared alone has only its own backward pass."""
    if capture.update is None or capture.update.accumulation:
        return capture.update
    return replace(capture.update, accumulation=Accumulation(capture.gradients or {}))


def _status(witness: GivenDiffer, entering: float) -> Status:
    """`entering` is the gap between the accumulated backward passes."""
    a, b = witness
    x, y = a.update.clipping, b.update.clipping
    equal_passes = entering <= tolerances.UPDATES_ALIKE or entering <= witness.limit
    limit = max(witness.limit, tolerances.GROWTH * entering) if equal_passes else witness.limit
    equal = witness.gap <= limit
    if not equal and any("clipping" in each.update.settings and not each.update.clipping for each in witness):
        return Unknown("an optimizer clips them in a way that was not recorded")
    if not equal and (equal_passes or a.update.stale != b.update.stale):
        return Differs(witness)
    if x and y:
        # Clipping hides a wrong factor only while it acts, and a wrong limit only while it does not.
        compared = (a.pressure, b.pressure) if equal_passes and a.pressure and b.pressure else (x.limit, y.limit)
        if x.by != y.by or abs(compared[0] / compared[1] - 1) > limit:
            return Differs(witness)
    elif (x or y) and not (equal and (a.pressure or b.pressure or 0) > 1):
        return Unknown("only one loop was seen to clip, and the other may do so by its own code", witness)
    if equal:
        return Agrees("both optimizers get the same gradients")
    if entering == np.inf:
        return Unknown(_INCOMPLETE)
    if max(a.misfit, b.misfit) <= witness.limit and witness.near(a.factor, b.factor):
        return Agrees("both loops multiply the backward passes' gradients by one factor")
    return Unknown("they differ, and so do those of the backward passes")


def verify_given_alone(capture: Capture) -> Result:
    """Against a model with no loop of its own.

    The optimizer should get the gradient of the loss that the model returns. One outside it is taken to be a mean.
    """
    update, held = capture.update, capture.gradients or {}
    if not (update and update.gradients and (summed := update.accumulation)):
        return _doubt(_INCOMPLETE)
    own = passage(update)
    losses = [held[name] for name in capture.outputs.values() if name in held and held[name].size == 1]
    weight = float(real(losses[0]).item()) if len(losses) == 1 else fmean(summed.scales) * summed.replicas
    limit = max(tolerances.UNRECORDED, tolerances.ARITHMETIC * formats.unit_of(list(held.values())))
    if max(own.misfit, abs(own.factor * weight - 1)) > limit:
        what = "the gradients of the whole batch's loss" if len(losses) == 1 else "the mean over the ranks"
        return _doubt(f"they are not {what}. Record the other model's loop too, to see whether that is meant")
    message = "What the loop does outside the model was not compared. Record the other model's loop to compare it."
    claim = Claim((GIVEN,), Agrees("the optimizer gets the gradients of the whole batch"), "backward")
    return Result((claim,), notes=(Finding("unexplained", message, phase="step"),))


def passage(update: Update) -> Passage:
    assert update.accumulation is not None
    held, given = update.accumulation.gradients, update.gradients
    names = [name for name in given if name in held]
    factor = nearest_factor([(held[name], given[name]) for name in names])
    misfits = gradient_gaps(names, lambda name: (factor * real(held[name]), given[name]))
    worst = max(misfits, key=misfits.__getitem__, default="")
    if (clipping := update.clipping) and clipping.by == "global norm" and clipping.norm:
        factor *= max(1.0, clipping.norm / clipping.limit)
    return Passage(update, factor, misfits.get(worst, np.inf), worst)


def _doubt(why: str) -> Result:
    return unknown(GIVEN, f"The gradients that the optimizer is given were not judged: {why}.", "backward")


@dataclass(frozen=True, eq=False)
class SameSamples(Witness):
    """Every rank runs the whole model on the same samples, where the other run has more."""

    side: SideName
    ranks: int
    place: Place | None

    @property
    def fault(self) -> str:
        return "every rank has the same samples"
