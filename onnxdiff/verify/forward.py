"""The claims about the forward pass: one or more for each region, about the outputs that depend on it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.claims import CALLS, Agrees, Claim, Differs, Observable, Unknown, Waived, Witness
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, RegionResult, SideName
from onnxdiff.core.result import Result
from onnxdiff.reference import tolerances
from onnxdiff.verify.casts import verify_casts, verify_tables
from onnxdiff.verify.changes import SameWeights
from onnxdiff.verify.coverage import observable, uncovered
from onnxdiff.verify.differences import verify_differences
from onnxdiff.verify.drift import Drifts, accounted_for, amplifiers, drift, raises_doubt
from onnxdiff.verify.experiment import Experiment, attempt
from onnxdiff.verify.first_pass import first_pass
from onnxdiff.verify.float64 import verify_rounding
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.hidden import verify_hidden
from onnxdiff.verify.latent import verify_latent
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.padding import Padding, with_padding
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus, Unjudged
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.settled import Settled, afresh
from onnxdiff.verify.weights import IndependentStart, independent_start, silent_ties, verify_weights


@dataclass(frozen=True)
class Forward:
    """The forward pass's result, with what the later phases and the diagnosis build on."""

    result: Result
    """It has one region for each of the matcher's, the models' inputs included."""
    known: RegionClaims
    fresh: FreshExperiments
    drifts: Drifts
    sound: Set[int]
    """The regions whose recorded values can only be apart by rounding."""

    @property
    def models(self) -> ModelPair:
        return self.fresh.models

    @property
    def shown(self) -> list[Region]:
        """The regions of the report. The models' inputs are regions to the matcher, but nothing a user would count."""
        return [x for x in self.models.regions if not x.is_input or x.index in self.known.faults]


@dataclass(frozen=True, eq=False)
class OneSidedNonfinite(Witness):
    """Every call agrees on equal input, and still only this side's outputs hold NaN or Inf."""

    models: ModelPair
    side: SideName


def verify_forward(
    models: ModelPair,
    selection: Selection,
    progress: Callable[[str], None],
    where: Padding | None = None,
    settled: Settled | None = None,
) -> Forward:
    drifts = {region.index: drift(models, region) for region in models.regions}
    independent = independent_start(models) if _outputs_differ(models, drifts) else None
    plain = Experiment(models, changes=(SameWeights(),) if independent else ())
    fresh = FreshExperiments(plain)
    recall = settled.recall_for(fresh) if settled else afresh

    def sound_in(known: RegionClaims) -> set[int]:
        return set() if independent else known.apart_by_rounding(models)

    known = first_pass(fresh, selection, progress, recall)
    progress("Trying the regions on other values")
    known = known.plus(verify_differences(fresh, known))
    known = known.plus(verify_hidden(fresh, known, recall))
    known = known.plus(verify_rounding(fresh, known, sound_in(known), drifts))
    known = known.plus(verify_tables(plain, sound_in(known)))
    known = known.plus(verify_casts(plain, known))
    sound = sound_in(known)
    known = _beside_ignored(models, selection, known)
    known = known.plus(_unaccounted(models, amplifiers(models, drifts, sound)))
    known = with_padding(plain, known, where)
    known = known.plus(verify_weights(plain, known))
    agreeing = [x for x in models.regions if known.agreeing.get(x.index) and x.index not in known.faults]
    known = known.plus(verify_latent(plain, agreeing, recall))

    claims = [*_of_whole_models(models, known, independent), *_of_regions(models, known, drifts), *uncovered(models)]
    regions = tuple(_region_result(region, known, drifts[region.index]) for region in models.regions)
    return Forward(Result(tuple(claims), regions=regions), known, fresh, drifts, sound)


def _outputs_differ(models: ModelPair, drifts: Drifts) -> bool:
    """Weights with nothing in common can still be one model, with its channels in another order."""
    ends = [drifts[region.index] for region in models.regions if region.a.output in models.graphs["a"].outputs]
    return models.sides["a"].capture.failure is not None or any(gap is None or gap > tolerances.VISIBLE for gap in ends)


def _beside_ignored(models: ModelPair, selection: Selection, known: RegionClaims) -> RegionClaims:
    """A difference in a region with both ignored and other calls may be either's."""
    mixed = {index for index in known.faults if selection.touches(models, models.regions[index])}
    doubt = Unknown("it differs, and its ignored calls cannot be told from the rest")
    known = replace(known, measured={index: each for index, each in known.measured.items() if index not in mixed})
    return known.changed(lambda index, status: doubt if index in mixed else status)


def _unaccounted(models: ModelPair, regions: Iterable[Region]) -> Iterator[RegionStatus]:
    for region in regions:
        if not attempt(accounted_for, models, region):
            yield region.index, Unjudged("replaying its calls does not give what they gave in the recorded run")


def _of_regions(models: ModelPair, known: RegionClaims, drifts: Drifts) -> Iterator[Claim]:
    ending: dict[int, list[Observable]] = defaultdict(list)
    for pair, region in models.ends():
        ending[region.index].append(observable(pair))
    depending: dict[int, tuple[Observable, ...]] = {}
    for region in reversed(models.regions):
        later = [about for reader in models.readers[region.index] for about in depending[reader]]
        depending[region.index] = tuple(dict.fromkeys([*ending[region.index], *later]))
    claimed = {index for index, _ in known.statuses}
    missing = [(x.index, Unknown("no experiment has judged it")) for x in models.regions if x.index not in claimed]
    for index, status in sorted([*known.statuses, *missing], key=itemgetter(0)):
        if isinstance(status, Unjudged) and not raises_doubt(models, models.regions[index], drifts, status.gain):
            status = Agrees("the two recorded runs are close before it and after it")
        # What is left out in the middle of a model leaves its outputs to the rest.
        about = tuple(ending[index]) if isinstance(status, Waived) else depending[index]
        if about or not isinstance(status, Agrees | Waived) or status.witness:
            yield Claim(about or (CALLS,), status, region=index)


def _of_whole_models(models: ModelPair, known: RegionClaims, independent: IndependentStart | None) -> Iterator[Claim]:
    outputs = tuple(observable(pair) for pair, _ in models.ends()) or (CALLS,)
    if independent:
        yield Claim(outputs, Differs(independent))
    elif not known.faults and not known.ignored and (side := _nonfinite_side(models)):
        yield Claim(outputs, Differs(OneSidedNonfinite(models, side)))
    for tie in silent_ties(models):
        yield Claim(outputs, Agrees("the weights are equal for now", tie))
    judged = [region for region in models.regions if not region.is_input and region.index not in known.ignored]
    if not judged and (known.ignored or not models.ends()):
        yield Claim((CALLS,), Unknown("no call was judged"))


def _nonfinite_side(models: ModelPair) -> SideName | None:
    """The side whose outputs are NaN or Inf where the other's are not, if any."""
    for pair in (pair for pair in models.outputs if pair.a and pair.b):
        a, b = (real(models.sides[side].capture.tensors[pair[side] or ""]) for side in SIDES)
        if a.shape == b.shape:
            if (np.isnan(a) & ~np.isnan(b) | np.isinf(a) & np.isfinite(b)).any():
                return "a"
            if (np.isnan(b) & ~np.isnan(a) | np.isinf(b) & np.isfinite(a)).any():
                return "b"
    return None


def _region_result(region: Region, known: RegionClaims, gap: float | None) -> RegionResult:
    """The report puts a finding's cause in the place of `rounding`."""
    a, b = (tuple(call.place for call in region.subgraph(side).calls) for side in SIDES)
    measured = known.measured.get(region.index)
    result = RegionResult(a, b, "rounding", measured.excess if measured else None, gap)
    if region.index in known.unjudged and region.index not in known.faults:
        return replace(result, result="not judged", reason=known.unjudged[region.index])
    return replace(result, result="ignored") if region.index in known.ignored else result
