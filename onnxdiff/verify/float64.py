"""Prove that a large gap is rounding: it must shrink when both sides run in float64.

Where a bound is wide, or the two recorded runs are visibly apart, agreement within the bound proves nothing. Those
regions run again with no bounds. A gap that is too small to count is carried on, until it vanishes or grows.
"""

from collections.abc import Iterator

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real
from onnxdiff.core.claims import Agrees, Differs, Status
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.sampling import element_sizes, typical_size
from onnxdiff.verify.cancellation import CancellationSearch
from onnxdiff.verify.changes import Carried
from onnxdiff.verify.differences import confirmed
from onnxdiff.verify.drift import Drifts, is_visible
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.masked_rows import masked_share
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence, outcome_of
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus, Unjudged
from onnxdiff.verify.witnesses import ResultsDiffer

_LONGEST_PATH = 12


def verify_rounding(
    fresh: FreshExperiments, known: RegionClaims, sound: set[int], drifts: Drifts
) -> Iterator[RegionStatus]:
    """`sound` holds the regions whose recorded values can only be apart by rounding."""
    models, search = fresh.models, CancellationSearch(fresh, known.agreeing)
    suspects = {index for index, each in known.measured.items() if each.loose}
    suspects |= {x for x in sound | known.in_groups if is_visible(models, models.regions[x], drifts[x])}
    carried: dict[tuple[SideName, int], Bounded] = {}
    paths: dict[int, set[int]] = {}
    wide = fresh.plain.by("float64")
    for region in models.regions:
        index = region.index
        if index not in known.measured or index in known.faults:
            continue
        if index in known.in_groups and not known.agreeing[index]:
            continue
        path = {index}.union(*(paths.get(source, ()) for source in region.sources))
        if index not in suspects and len(path) == 1:
            continue
        found = attempt(_in_float64, wide.changed(Carried(carried)), region, path, fresh.plain, index in sound)
        if isinstance(found, Failed):
            yield index, Unjudged(f"its gap could not be shown to be rounding: {found.reason}")
        elif isinstance(found, Divergence):
            yield from _claims(wide, search, region, models.regions[min(path)], found, drifts).items()
        elif found and len(path) < _LONGEST_PATH:
            (carried["a", index], carried["b", index]), paths[index] = found, path


def _in_float64(
    wide: Experiment, region: Region, path: set[int], plain: Experiment, sound: bool
) -> Divergence | tuple[Bounded, Bounded] | None:
    """How the two runs differ, or their results if the gap is worth carrying on, or None if it is rounding."""
    a, b = (wide.result(region, side) for side in SIDES)
    outcome = outcome_of(wide.models, region, a, b)
    if not outcome.agrees:
        return outcome.divergence if _is_native(plain, region, path, (a, b), sound) else None
    return (a, b) if _is_more_than_constants(wide.models, region, a, b) else None


def _claims(
    wide: Experiment, search: CancellationSearch, region: Region, origin: Region, divergence: Divergence, drifts: Drifts
) -> dict[int, Status]:
    """For a gap that stays in float64. It starts at `origin`, where it may be too small to count."""
    models = wide.models
    if masked_share(models, region, divergence):
        witness = ResultsDiffer(wide, region, divergence)
        close = all(
            is_float(models.recorded(end, "b").dtype) and not is_visible(models, end, drifts[end.index])
            for _, end in models.ends()
        )
        return {region.index: Agrees("those rows reach no output", witness) if close else Differs(witness)}
    if origin is not region:
        return {origin.index: Differs(ResultsDiffer(wide, origin, divergence, magnified=True))}
    return search.claims(wide, region) or {region.index: confirmed(wide, region)}


def _is_more_than_constants(models: ModelPair, region: Region, a: Bounded, b: Bounded) -> bool:
    if not is_float(b.value.dtype):
        return False
    other = region.layout.to_a(b.value)
    size = np.minimum(element_sizes(other), tolerances.OUTSIZED * typical_size(other))
    return bool((gap(real(a.value), other) > tolerances.ORDINARY * models.unit(region) * size).any())


def _is_native(plain: Experiment, region: Region, path: set[int], wide: tuple[Bounded, Bounded], sound: bool) -> bool:
    """Whether the models have that gap too. In float32, adding -1e9 to a score leaves nothing of it."""
    replayed = attempt(lambda: list(plain.by("bare").through(path))[-1])
    if not isinstance(replayed, Failed):
        own, other = replayed[1].value, replayed[2].value
    elif sound:
        own, other = (plain.models.recorded(region, side) for side in SIDES)
    else:
        raise NotEvaluable(replayed.reason)
    if not own.shape == wide[0].shape == region.layout.shape or not other.size == wide[1].value.size == own.size:
        return True
    native, precise = _gap(region, own, other), _gap(region, wide[0].value, wide[1].value)
    parted = precise > wide[0].radius + region.layout.to_a(wide[1].radius)
    stays = (native <= tolerances.SHRINKS * precise) & (precise <= tolerances.SHRINKS * native)
    return bool(parted.any() and stays[parted].mean() >= 1 / tolerances.SHRINKS)


def _gap(region: Region, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(gap(*(np.asarray(exact(x).widened().value) for x in (a, region.layout.to_a(b)))))
