"""Make a claim of a region whose two results differ, or whose calls failed their audit.

A difference is the models' own unless one of these shows otherwise:

1. Later calls cancel it.
2. It goes away once the ONNX forms are checked against native replays. Then an export is wrong.
3. It is the rounding of a table of sines, or of a number that Python read from a tensor.
"""

from collections.abc import Iterator
from itertools import chain

from onnxdiff.core.arrays import gap, holds_sines, real
from onnxdiff.core.claims import Agrees, Differs, Status
from onnxdiff.core.draws import is_mask
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.match.transfer import both_pieces
from onnxdiff.reference import tolerances
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.cancellation import CancellationSearch
from onnxdiff.verify.changes import Inexact, SameWeights
from onnxdiff.verify.experiment import Experiment, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.kernels import kernel_claim
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Outcome
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus
from onnxdiff.verify.replacements import Fix, Search, numbers_in, suggested_fixes
from onnxdiff.verify.witnesses import ResultsDiffer, WeightsDiffer


def verify_differences(fresh: FreshExperiments, known: RegionClaims) -> Iterator[RegionStatus]:
    search, cancelled = CancellationSearch(fresh, known.agreeing), set[int]()
    for index, agrees in known.agreeing.items():
        region = fresh.models.regions[index]
        if not agrees and index not in cancelled:
            group = search.claims(fresh.plain, region)
            cancelled |= group.keys()
            yield from group.items()
        if not agrees and index in cancelled:
            continue
        if not agrees:
            status = confirmed(fresh.plain.routed(region), region, hidden=index in search.hidden)
            yield index, status
            if isinstance(status, Differs):
                continue
        if kernel := kernel_claim(fresh.plain, region):
            yield index, kernel


def confirmed(experiment: Experiment, region: Region, *, hidden: bool = False) -> Status:
    """The claim for a region that differs in this experiment, and that nothing cancels."""
    return attempt(_confirmed, experiment, region, hidden)


def _confirmed(experiment: Experiment, region: Region, hidden: bool) -> Status:
    outcome = _checked(experiment, region)
    if outcome.agrees:
        return Agrees("native replays agree, though an export does not")
    if _is_table_rounding(experiment, region):
        return Agrees("the sides' tables differ only in their last bits")
    weights_too = not experiment.same_weights and bool(experiment.models.unequal_weights(region))
    if weights_too:
        with_same = _checked(experiment.changed(SameWeights()), region)
        if with_same.agrees and _are_computed_tables(experiment.models, region):
            return Agrees("each side computes the table, with its own last bits", WeightsDiffer(experiment, region))
        if with_same.agrees:
            return Differs(WeightsDiffer(experiment, region, outcome.divergence, hidden=hidden))
        experiment, outcome = experiment.changed(SameWeights()), with_same
    if _is_readout_rounding(experiment, region, outcome):
        return Agrees("a number that Python read carries that run's rounding")
    return Differs(ResultsDiffer(experiment, region, outcome.divergence, weights_too=weights_too, hidden=hidden))


def _checked(experiment: Experiment, region: Region) -> Outcome:
    """Where the replays fail, the difference between the audited forms stands."""
    if experiment.method == "reference" and all(side.replay for side in experiment.models.sides.values()):
        return attempt(experiment.by("checked").compare, region) or experiment.compare(region)
    return experiment.compare(region)


def _is_table_rounding(experiment: Experiment, region: Region) -> bool:
    """Each side's constructor works out its own sines, with its own last bits."""
    tables = set()
    for side, graph in experiment.models.graphs.items():
        for key in region.subgraph(side).program.leaves:
            if isinstance(key, str) and key in graph.tables:
                table = graph.capture.tensors[key]
                if holds_sines(table) and not is_mask(table):
                    tables.add((side, key))
    return bool(tables) and _checked(experiment.changed(Inexact(tables)), region).agrees


def _are_computed_tables(models: ModelPair, region: Region) -> bool:
    """Whether all the unequal weights are untrained, and differ by no more than computing them again would make."""
    a, b = (models.sides[side].capture for side in SIDES)
    for pair in models.unequal_weights(region):
        own, other = map(real, both_pieces(pair, a, b))
        trained = b.values[pair.b.piece.parameter].requires_grad
        if trained or (gap(own, other) > tolerances.LAST_BITS * element_sizes(other)).any():
            return False
    return True


def _is_readout_rounding(experiment: Experiment, region: Region, outcome: Outcome) -> bool:
    """Whether the results agree once such a number moves by no more than its rounding."""
    if outcome.deviation is None or not any(x.follows_readout for side in SIDES for x in region.subgraph(side).calls):
        return False
    aligned, search = align_calls(experiment.models, region), Search(experiment, region, outcome.divergence)

    def is_small(fix: Fix) -> bool:
        return fix.call.follows_readout and all(
            isinstance(value, float) and abs(value - fix.call.arguments[name]) <= tolerances.READOUT * abs(value)
            for name, value in fix.arguments.items()
        )

    for side in SIDES:
        read = [(call, name) for call, name in numbers_in(aligned, side) if call.follows_readout]
        fitted = (fix for call, name in read for fix in search.fitted(side, call, name))
        if any(is_small(fix) and search.works(fix) for fix in chain(suggested_fixes(aligned, side), fitted)):
            return True
    return False
