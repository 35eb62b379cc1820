"""Judge the forward pass: every region on equal input, and then the cause of each one that differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite

from onnxdiff.core.arrays import is_float
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge import drift
from onnxdiff.judge.blame import align_calls, place_of
from onnxdiff.judge.cancellation import CancellationSearch
from onnxdiff.judge.casts import cast_findings
from onnxdiff.judge.consolidation import consolidate, distinct
from onnxdiff.judge.definitions import definition_finding
from onnxdiff.judge.diagnosis import Diagnosis
from onnxdiff.judge.exports import export_finding
from onnxdiff.judge.float64 import Parting, narrow_table_finding, partings
from onnxdiff.judge.fresh_inputs import FreshInputs
from onnxdiff.judge.hidden import HiddenDifferences
from onnxdiff.judge.kernels import export_notes, off_calls
from onnxdiff.judge.latent import idle_notes, latent_notes
from onnxdiff.judge.masks import masked_rows_finding
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.judge.nonfinite import nonfinite_notes, one_sided
from onnxdiff.judge.padding import Padding, settle_padding
from onnxdiff.judge.random_masks import applied_masks, mask_finding
from onnxdiff.judge.randomness import distribution_finding, draws_freely, dropout_finding
from onnxdiff.judge.screening import is_identical
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.states import RegionStates, observations, region_result, without_fault_behind
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.judge.weights import independent_start, tie_notes, weights_beside_faults, weights_finding
from onnxdiff.reference import tolerances


@dataclass(frozen=True)
class Judgement:
    """The forward pass's result, with what the later phases build on."""

    result: Result
    """It has one region for each of the matcher's, the models' inputs included."""
    states: RegionStates
    setup: Setup

    def shown(self, models: ModelPair) -> list[Region]:
        """The regions of the report. The models' inputs are regions to the matcher, but nothing a user would count."""
        return [region for region in models.regions if not region.is_input or region.index in self.states.faults]


def judge_forward(
    models: ModelPair, selection: Selection, progress: Callable[[str], None], where: Padding | None = None
) -> Judgement:
    changes = WeightChanges(models)
    drifts = {region.index: drift.drift(models, region) for region in models.regions}
    independent = independent_start(models, changes) if _outputs_differ(models, drifts) else None
    setup = Setup(same_weights=independent is not None)
    states = RegionStates()
    for region in models.regions:
        progress(f"Judging the regions: {region.index / len(models.regions):.0%}")
        _evaluate(models, region, setup, selection, states)
    progress("Looking for causes")
    fresh = FreshInputs(models, setup)
    diagnosis = Diagnosis(models, changes, setup, _cleared(models, states), fresh)
    search = CancellationSearch(models, states.agreeing, fresh)
    _diagnose(models, diagnosis, search, setup, states)
    _find_hidden(models, diagnosis, fresh, states)

    def sound_regions() -> set[int]:
        return set() if independent else without_fault_behind(models, states)

    unseen = _confirm_rounding(models, diagnosis, search, setup, states, sound_regions(), drifts)
    if (table := narrow_table_finding(models, sound_regions(), setup)) and table.region is not None:
        states.faults[table.region] = table
    states.faults |= cast_findings(models, states)
    _doubt_beside_ignored(models, selection, states)
    sound = sound_regions()
    amplifiers = drift.amplifiers(models, drifts, sound)
    for region in amplifiers:
        if not drift.accounted_for(models, region):
            states.unjudged[region.index] = "replaying its calls does not give what they gave in the recorded run"
    amplifiers = [region for region in amplifiers if isfinite(drifts[region.index] or 0)]  # Two masks' fills are not.
    padded = settle_padding(models, states, setup, where)
    findings = [*filter(None, [independent]), *consolidate(models, dict(sorted(states.faults.items())))]
    findings += [] if independent else weights_beside_faults(models, changes, states.faults)
    nonfinite = [note for side in SIDES for note in nonfinite_notes(models.graphs[side], side, models.name(side))]
    if not findings and not states.ignored and (side := one_sided(models)):
        findings.append(_nonfinite_finding(nonfinite, side))
    states.doubts |= {
        i: why for i, why in states.unjudged.items() if drift.raises_doubt(models, models.regions[i], drifts)
    }
    agreeing = [r for r in models.regions if states.agreeing.get(r.index) and r.index not in states.faults]
    blamed = {(side, call.index) for index in states.faults for side, call in off_calls(models, models.regions[index])}
    notes = [
        *nonfinite,
        *padded,
        *unseen,
        *(drift.amplifier_note(models, r, drifts) for r in amplifiers if r.index not in states.unjudged),
        *([] if states.doubts else drift.output_notes(models, sound)),
        *_silent_differences(models, changes, agreeing, states, setup),
        *latent_notes(models, agreeing, setup),
        *export_notes(models, blamed),
        *idle_notes(models),
        *tie_notes(models),
    ]
    results = tuple(region_result(region, states, drifts[region.index]) for region in models.regions)
    entries = observations(models, states, differing=bool(findings) and not states.faults)
    return Judgement(Result(entries, tuple(findings), tuple(distinct(notes)), results), states, setup)


def _outputs_differ(models: ModelPair, drifts: dict[int, float | None]) -> bool:
    """Weights with nothing in common can still be one model, with its channels in another order."""
    ends = [drifts[region.index] for region in models.regions if region.a.output in models.graphs["a"].outputs]
    return any(gap is None or gap > tolerances.VISIBLE for gap in ends)


def _of_export(models: ModelPair, region: Region, finding: Finding | None) -> Finding | None:
    return finding and (export_finding(models, align_calls(models, region), None, finding) or finding)


def _evaluate(models: ModelPair, region: Region, setup: Setup, selection: Selection, states: RegionStates) -> None:
    if selection.leaves_out(models, region):
        states.ignored.add(region.index)
        return
    try:
        if masks := applied_masks(models, region):
            finding = mask_finding(models, region, masks, setup)
        elif draws_freely(region):
            finding = _of_export(models, region, distribution_finding(models, region))
        elif is_identical(models, region, setup):
            finding, states.agreeing[region.index], states.excess[region.index] = None, True, 0.0
        else:
            finding = _of_export(models, region, dropout_finding(models, region))
            outcome = models.compare(region, models.routed(region, setup))
            if outcome.agrees and outcome.deviation and outcome.deviation.is_loose(models.parting(region)):
                states.loose.add(region.index)
            if outcome.agrees and outcome.deviation and outcome.deviation.vacuous > tolerances.MOSTLY:
                raise NotEvaluable("rounding alone could change its result entirely")
            states.agreeing[region.index] = outcome.agrees
            if outcome.deviation:
                states.excess[region.index] = outcome.deviation.excess
    except NotEvaluable as error:
        states.unjudged[region.index] = str(error)
        return
    if finding:
        states.faults[region.index] = finding


def _cleared(models: ModelPair, states: RegionStates) -> set[tuple[SideName, int]]:
    agreeing = (models.regions[index] for index, agrees in states.agreeing.items() if agrees)
    return {(side, call.index) for region in agreeing for side in SIDES for call in region.subgraph(side).calls}


def _diagnose(
    models: ModelPair, diagnosis: Diagnosis, search: CancellationSearch, setup: Setup, states: RegionStates
) -> None:
    settled: set[int] = set()
    for index, agrees in states.agreeing.items():
        region = models.regions[index]
        if not agrees and index not in settled and (group := search.cancelling(region, setup)):
            states.merged.append(group)
            settled |= group
        if index in states.faults:
            continue
        finding = None if agrees or index in settled else diagnosis.of_differing(region, models.routed(region, setup))
        if finding := finding or (None if index in settled and not agrees else diagnosis.of_agreeing(region)):
            states.faults[index] = _as_hidden(finding) if index in search.hidden else finding


def _find_hidden(models: ModelPair, diagnosis: Diagnosis, fresh: FreshInputs, states: RegionStates) -> None:
    hidden, merged = HiddenDifferences(models, fresh), set[int]().union(*states.merged)
    for region in (models.regions[index] for index, agrees in states.agreeing.items() if agrees):
        if region.index in states.faults or region.index in merged or not (found := hidden.showing(region)):
            continue
        part, setup = found
        search = CancellationSearch(models, states.agreeing, fresh)
        if part is region and (group := search.cancelling(region, setup)):
            states.merged.append(group)
            merged |= group
        elif finding := diagnosis.of_differing(part, setup):
            states.faults[region.index] = _as_hidden(finding)


def _as_hidden(finding: Finding) -> Finding:
    return replace(finding, message=f"{finding.message} This input and these weights hide it, and others show it.")


def _confirm_rounding(
    models: ModelPair,
    diagnosis: Diagnosis,
    search: CancellationSearch,
    setup: Setup,
    states: RegionStates,
    sound: set[int],
    drifts: Mapping[int, float | None],
) -> list[Finding]:
    """Make findings of the gaps that float64 does not shrink. Gives notes for those that never reach an output."""
    merged, wide, notes = set[int]().union(*states.merged), replace(setup, values="float64"), []
    agreeing = {index for index in (*states.agreeing, *states.loose) if index not in states.faults} - {
        index for index in merged if not states.agreeing[index]
    }
    suspects = states.loose | {
        index for index in sound | merged if drift.is_visible(models, models.regions[index], drifts[index])
    }
    close = all(
        is_float(models.recorded(end, "b").dtype) and not drift.is_visible(models, end, drifts[end.index])
        for _, end in models.ends()
    )
    for found in partings(models, agreeing, suspects, sound, setup):
        if not isinstance(found, Parting):
            states.unjudged.setdefault(*found)
            continue
        region, finding = found.origin, masked_rows_finding(models, found.region, found.outcome)
        if finding and close:
            notes.append(replace(finding, message=f"{finding.message} That does not reach the outputs."))
            continue
        if not finding and region is not found.region:
            finding = definition_finding(models, region, align_calls(models, region), found.outcome, None)
            finding = replace(finding, message=f"{finding.message} The gap is small here, and later calls magnify it.")
        elif not finding and (group := search.cancelling(region, wide)):
            states.merged.append(group)
        elif not finding:
            finding = diagnosis.of_differing(region, wide)
        if finding and finding.region is not None:
            states.faults[finding.region] = finding
            states.unjudged.pop(finding.region, None)
    return notes


def _doubt_beside_ignored(models: ModelPair, selection: Selection, states: RegionStates) -> None:
    """A difference in a region with both ignored and other calls may be either's."""
    for index in [index for index in states.faults if selection.touches(models, models.regions[index])]:
        del states.faults[index]
        states.agreeing.pop(index, None)
        states.unjudged[index] = states.doubts[index] = "it differs, and its ignored calls cannot be told from the rest"


def _nonfinite_finding(notes: list[Finding], side: SideName) -> Finding:
    note = next(note for note in notes if note.side == side)
    notes.remove(note)
    return replace(
        note,
        message=f"{note.message} The other side has a number there. The calls agree on equal input, so rounding "
        "pushed this side over an edge.",
        fix="Keep this call's operands away from the edge, with a clip or an epsilon.",
    )


def _silent_differences(
    models: ModelPair, changes: WeightChanges, agreeing: Sequence[Region], states: RegionStates, setup: Setup
) -> Iterator[Finding]:
    for region in [] if setup.same_weights else agreeing:
        if (unequal := models.unequal_weights(region)) and align_calls(models, region).same_spelling:
            note = weights_finding(changes, region, unequal, None)
            yield replace(note, message=f"{note.message} This input does not show it.")
    for group in states.merged:
        a, b = align_calls(models, models.regions[min(group)]).suspects()
        message = "The two sides differ here, but the calls after it cancel the difference, on fresh inputs too."
        yield Finding("definition", message, place_of(a), place_of(b), kind="cancelled", region=min(group))
