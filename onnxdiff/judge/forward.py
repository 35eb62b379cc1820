"""Judge the forward pass: every region on equal input, and then the cause of each one that differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxdiff.core.mode import output_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, Observation, RegionResult, SideName
from onnxdiff.core.result import Result
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge import drift
from onnxdiff.judge.blame import align_calls, place_of
from onnxdiff.judge.cancellation import CancellationSearch
from onnxdiff.judge.consolidation import consolidate, distinct
from onnxdiff.judge.diagnosis import Diagnosis
from onnxdiff.judge.kernels import export_notes, off_calls
from onnxdiff.judge.latent import idle_notes, latent_notes
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.judge.nonfinite import nonfinite_notes, one_sided
from onnxdiff.judge.randomness import distribution_finding, draws_freely, dropout_finding
from onnxdiff.judge.screening import is_identical
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.judge.weights import independent_start, weights_finding
from onnxdiff.reference import tolerances


@dataclass
class RegionStates:
    """What is known of each region, by its index."""

    agreeing: dict[int, bool] = field(default_factory=dict)
    """For every region that was evaluated."""
    excess: dict[int, float] = field(default_factory=dict)
    unjudged: dict[int, str] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)
    merged: list[set[int]] = field(default_factory=list)
    """Groups that differ inside and agree as a whole."""
    faults: dict[int, Finding] = field(default_factory=dict)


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


def judge_forward(models: ModelPair, selection: Selection, progress: Callable[[str], None]) -> Judgement:
    changes = WeightChanges(models)
    drifts = {region.index: drift.drift(models, region) for region in models.regions}
    independent = independent_start(models, changes) if _outputs_differ(models, drifts) else None
    setup = Setup(same_weights=independent is not None)
    states = RegionStates()
    for region in models.regions:
        progress(f"Judging the regions: {region.index / len(models.regions):.0%}")
        _evaluate(models, region, setup, selection, states)
    progress("Looking for causes")
    _diagnose(models, changes, setup, states)
    sound = set() if independent else _without_fault_behind(models, states)
    amplifiers = drift.amplifiers(models, drifts, sound)
    for region in amplifiers:
        if not drift.accounted_for(models, region):
            states.unjudged[region.index] = "replaying its calls does not give what they gave in the recorded run"
    findings = [*filter(None, [independent]), *consolidate(models, dict(sorted(states.faults.items())))]
    nonfinite = [note for side in SIDES for note in nonfinite_notes(models.graphs[side], side, models.name(side))]
    if not findings and not states.ignored and (side := one_sided(models)):
        findings.append(_nonfinite_finding(nonfinite, side))
    doubts = {index: why for index, why in states.unjudged.items() if drift.raises_doubt(models.regions[index], drifts)}
    agreeing = [r for r in models.regions if states.agreeing.get(r.index) and r.index not in states.faults]
    blamed = {(side, call.index) for index in states.faults for side, call in off_calls(models, models.regions[index])}
    notes = [
        *nonfinite,
        *(drift.amplifier_note(models, r, drifts) for r in amplifiers if r.index not in states.unjudged),
        *([] if doubts else drift.output_notes(models, sound)),
        *_silent_differences(models, changes, agreeing, states, setup),
        *latent_notes(models, agreeing, setup),
        *export_notes(models, blamed),
        *idle_notes(models),
    ]
    results = tuple(_result(region, states, drifts[region.index]) for region in models.regions)
    entries = _observations(models, states, doubts, differing=bool(findings) and not states.faults)
    return Judgement(Result(entries, tuple(findings), tuple(distinct(notes)), results), states, setup)


def _observations(
    models: ModelPair, states: RegionStates, doubts: Mapping[int, str], *, differing: bool
) -> tuple[Observation, ...]:
    """Each output is what the regions that lead to it make it."""
    found: dict[int, Observation] = {}
    for region in models.regions:
        before = [found[source] for source in region.sources]
        doubt = next(filter(None, [doubts.get(region.index), *(each.doubt for each in before)]), None)
        differs = differing or region.index in states.faults or any(each.status == "differs" for each in before)
        found[region.index] = Observation(
            "output", "", "differs" if differs else "unknown" if doubt else "agrees", doubt
        )
        if region.index in states.ignored and found[region.index].status == "agrees":
            found[region.index] = Observation("output", "", "waived")
    ends = {(region.a.output, region.b.output): region.index for region in models.regions}
    return tuple(
        replace(found[ends[pair.a, pair.b]], name=output_name(pair.path))
        for pair in models.outputs
        if pair.a and pair.b
    )


def _outputs_differ(models: ModelPair, drifts: dict[int, float | None]) -> bool:
    """Weights with nothing in common can still be one model, with its channels in another order."""
    ends = [drifts[region.index] for region in models.regions if region.a.output in models.graphs["a"].outputs]
    return any(gap is None or gap > tolerances.VISIBLE for gap in ends)


def _evaluate(models: ModelPair, region: Region, setup: Setup, selection: Selection, states: RegionStates) -> None:
    if selection.leaves_out(models, region):
        states.ignored.add(region.index)
        return
    try:
        if draws_freely(region):
            finding = distribution_finding(models, region)
        elif is_identical(models, region, setup):
            finding, states.agreeing[region.index], states.excess[region.index] = None, True, 0.0
        else:
            finding = dropout_finding(models, region)
            outcome = models.compare(region, setup)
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


def _diagnose(models: ModelPair, changes: WeightChanges, setup: Setup, states: RegionStates) -> None:
    cleared: set[tuple[SideName, int]] = {
        (side, call.index)
        for index, agrees in states.agreeing.items()
        for side in SIDES
        for call in models.regions[index].subgraph(side).calls
        if agrees
    }
    diagnosis = Diagnosis(models, changes, setup, cleared)
    settled: set[int] = set()
    attempts = CancellationSearch(models, states.agreeing, setup)
    for index, agrees in states.agreeing.items():
        region = models.regions[index]
        if not agrees and index not in settled and (group := attempts.cancelling(region)):
            states.merged.append(group)
            settled |= group
        if index in states.faults:
            continue
        finding = None if agrees or index in settled else diagnosis.of_differing(region)
        if finding := finding or (None if index in settled and not agrees else diagnosis.of_agreeing(region)):
            states.faults[index] = finding


def _without_fault_behind(models: ModelPair, states: RegionStates) -> set[int]:
    """The regions whose recorded values can only be apart by rounding."""
    merged = {index for group in states.merged for index in group}
    clean: set[int] = set()
    for region in models.regions:
        random = any(call.random for side in SIDES for call in region.subgraph(side).calls)
        known = region.index in states.agreeing and region.index not in states.faults and not random
        if known and clean.issuperset(region.sources):
            clean.add(region.index)
    return clean - merged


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
        message = "The two sides differ here, but the calls after it cancel the difference, at least on this input."
        yield Finding("definition", message, place_of(a), place_of(b), kind="cancelled", region=min(group))


def _result(region: Region, states: RegionStates, gap: float | None) -> RegionResult:
    a, b = (tuple(call.place for call in region.subgraph(side).calls) for side in SIDES)
    measured = RegionResult(a, b, "rounding", states.excess.get(region.index), gap)
    if fault := states.faults.get(region.index):
        return replace(measured, result=fault.cause)
    if region.index in states.unjudged:
        return replace(measured, result="not judged", reason=states.unjudged[region.index])
    return replace(measured, result="ignored") if region.index in states.ignored else measured
