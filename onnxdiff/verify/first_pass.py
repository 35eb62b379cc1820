"""Measure every region once, on the recorded input."""

from collections.abc import Callable
from functools import partial

from onnxdiff.core.claims import Agrees, Status, Unknown, Waived
from onnxdiff.core.regions import Region
from onnxdiff.reference import tolerances
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.hidden import may_hide
from onnxdiff.verify.randomness import draws_freely, verify_draws
from onnxdiff.verify.region_claims import Measured, RegionClaims, RegionStatus, Unjudged
from onnxdiff.verify.screening import is_identical
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.settled import Recall

_ON_EQUAL_INPUT = Agrees("both sides give the same on equal input")


def first_pass(
    fresh: FreshExperiments, selection: Selection, progress: Callable[[str], None], recall: Recall
) -> RegionClaims:
    """A region whose results differ gets no claim yet. `differences.py` gives it one."""
    plain, models = fresh.plain, fresh.models
    measured, statuses = dict[int, Measured](), list[RegionStatus]()
    for region in models.regions:
        progress(f"Judging the regions: {region.index / len(models.regions):.0%}")
        if selection.leaves_out(models, region):
            statuses.append((region.index, Waived("--ignore or --only")))
            continue
        if region.is_random:
            statuses.append((region.index, _or_unjudged(fresh, region, attempt(verify_draws, plain, region))))
        if draws_freely(region):
            continue
        found = attempt(recall, region, "as recorded", partial(_measure, plain, region), _agrees)
        if isinstance(found, Unknown):
            statuses.append((region.index, _or_unjudged(fresh, region, found)))
            continue
        measured[region.index] = found
        if found.agrees:
            statuses.append((region.index, _ON_EQUAL_INPUT))
    return RegionClaims(measured, tuple(statuses))


def _measure(plain: Experiment, region: Region) -> Measured | Unjudged:
    if attempt(is_identical, plain, region):
        return Measured(agrees=True, excess=0.0)
    found = plain.routed(region).compare(region).deviation
    if found is None or not found.agrees:
        return Measured(agrees=False, excess=found.excess if found else None)
    if found.vacuous > tolerances.MOSTLY:
        return Unjudged("rounding alone could change its result entirely")
    return Measured(agrees=True, excess=found.excess, loose=found.is_loose(plain.models.parting(region)))


def _agrees(found: Measured | Unjudged) -> bool:
    return isinstance(found, Measured) and found.agrees


def _or_unjudged(fresh: FreshExperiments, region: Region, status: Status) -> Status:
    """Where an experiment fails, the recorded runs are all that is left. They do not show what this input hides."""
    if not isinstance(status, Failed):
        return status
    if not all(side.live for side in fresh.models.sides.values()):
        return Unjudged(status.reason)  # A file cannot run its opaque calls, by its nature.
    return status if may_hide(fresh, region) else Unjudged(status.reason, gain=tolerances.FAILED_GAIN)
