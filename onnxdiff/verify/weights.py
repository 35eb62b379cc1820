"""Claims about the weights themselves, beside those about the results that they give."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from onnxdiff.core.arrays import is_constant, real
from onnxdiff.core.claims import Agrees, Differs, Witness
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.match.transfer import both_pieces, differing
from onnxdiff.match.weights import WeightPair, fingerprint, fingerprint_of
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus
from onnxdiff.verify.witnesses import ResultsDiffer, WeightsDiffer

_SAMPLE = 1 << 16


@dataclass(frozen=True, eq=False)
class IndependentStart(Witness):
    models: ModelPair
    first: WeightPair
    unequal: int
    paired: int


@dataclass(frozen=True, eq=False)
class OneSidedTie(Witness):
    """This side uses one parameter for both pairs, and the other side has two."""

    models: ModelPair
    side: SideName
    pair: WeightPair
    earlier: WeightPair

    @property
    def fault(self) -> str:
        return f"only {self.side} ties {self.pair[self.side].piece.parameter}"


def independent_start(models: ModelPair) -> IndependentStart | None:
    """One witness for two models that share no learned weight, instead of one for each layer."""
    a, b = (models.sides[side].capture for side in SIDES)
    unequal = {pair for region in models.regions for pair in models.unequal_weights(region)}
    fitting = [pair for pair in models.weights if pair.layout]
    learned = [pair for pair in fitting if b.values[pair.b.piece.parameter].requires_grad]
    telling = [pair for pair in learned or fitting if pair.a.mixes_features]
    if not telling or not unequal.issuperset(telling):
        return None
    # A weight that was transposed, swapped or cut wrongly has no correlation either, but it has B's values.
    in_b = {fingerprint_of(pair.b, b) for pair in telling} - {None}
    for pair in telling:
        own, other = both_pieces(pair, a, b)
        from_b = fingerprint(own) in in_b or np.isin(sample_of(own)[:64], b.tensors[pair.b.piece.parameter]).all()
        if not (is_constant(own) or is_constant(other)) and (from_b or not is_uncorrelated(own, other)):
            return None
    return IndependentStart(models, telling[0], len(unequal), len(fitting))


def verify_weights(plain: Experiment, known: RegionClaims) -> Iterator[RegionStatus]:
    """Unequal weights where the results have not made a claim of them.

    In a region that differs anyway they are a second fault, which waiving the first must leave. Calls that are spelt
    in other ways may need other weights, so there they count only if equal weights leave a difference too.
    """
    models = plain.models
    for region in () if plain.same_weights else models.regions:
        if not models.unequal_weights(region):
            continue
        fault = known.faults.get(region.index)
        weights_too = isinstance(fault, ResultsDiffer) and fault.weights_too
        if not (align_calls(models, region).same_spelling or (weights_too and pair_one_to_one(models, region))):
            continue
        if fault and not isinstance(fault, WeightsDiffer):
            yield region.index, Differs(WeightsDiffer(plain, region))
        elif not fault and known.agreeing.get(region.index):
            yield region.index, Agrees("this input does not show it", WeightsDiffer(plain, region))


def pair_one_to_one(models: ModelPair, region: Region) -> bool:
    """Whether each of the region's unequal weights has one partner, which fits it and is read in this region."""
    pairs, calls = models.unequal_weights(region), {call.index for call in region.b.calls}
    if not all(pair.layout and pair.b.call.index in calls for pair in pairs):
        return False
    for side in SIDES:  # A weight with no partner may have been folded into the other side's.
        values, read = models.graphs[side].capture.values, region.subgraph(side).program.leaves
        if any(isinstance(x, str) and values[x].kind == "parameter" and x not in models.paired[side] for x in read):
            return False
    # The parts of a packed weight count as a weight each.
    names = {tuple((pair[x].piece.parameter, id(pair[x].piece.offsets)) for x in SIDES) for pair in pairs}
    return len(names) == len({a for a, _ in names}) == len({b for _, b in names})


def one_sided_tie(models: ModelPair, pair: WeightPair) -> OneSidedTie | None:
    for side in SIDES if pair.a.mixes_features else ():
        own, partner = pair[side].piece, pair[opposite(side)].piece
        if own.size != models.graphs[side].size(own.parameter):
            continue
        for earlier in takewhile(lambda each: each is not pair, models.weights):
            first, other = earlier[side].piece, earlier[opposite(side)].piece
            if first.parameter == own.parameter and other.parameter != partner.parameter and first.size == own.size:
                return OneSidedTie(models, side, pair, earlier)
    return None


def silent_ties(models: ModelPair) -> Iterator[OneSidedTie]:
    """Those between weights that are equal for now."""
    uses = {side: Counter(pair[side].piece.parameter for pair in models.weights) for side in SIDES}
    for pair in models.weights:
        lopsided = uses["a"][pair.a.piece.parameter] != uses["b"][pair.b.piece.parameter]
        tie = one_sided_tie(models, pair) if lopsided and pair.layout else None
        if tie and not differing([pair], *(side.capture for side in models.sides.values())):
            yield tie


def sample_of(array: np.ndarray) -> np.ndarray:
    return array.flat[:: max(1, array.size // _SAMPLE)]


def is_uncorrelated(a: np.ndarray, b: np.ndarray) -> bool:
    x, y = (values - values.mean() for values in (real(sample_of(a)), real(sample_of(b))))
    with np.errstate(all="ignore"):
        correlation = np.nan_to_num(x @ y / np.sqrt((x @ x) * (y @ y)))
    return bool(abs(correlation) < max(0.3, 4 / np.sqrt(a.size)))
