"""Judge the forward pass: every region on equal input, and then the cause of each one that differs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxdiff.errors import NotEvaluable
from onnxdiff.judge import drift
from onnxdiff.judge.bench import SIDES, Bench, Setup
from onnxdiff.judge.blame import line_up, place_of
from onnxdiff.judge.consolidation import consolidate, distinct
from onnxdiff.judge.diagnosis import Diagnosis
from onnxdiff.judge.ignoring import Selection
from onnxdiff.judge.kernels import export_notes, off_calls
from onnxdiff.judge.latent import idle_notes, latent_notes
from onnxdiff.judge.merging import MergeAttempts
from onnxdiff.judge.nonfinite import nonfinite_notes, one_sided
from onnxdiff.judge.randomness import distribution_finding, draws_freely, dropout_finding
from onnxdiff.judge.screening import is_identical
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.judge.weights import independent_start, weights_finding
from onnxdiff.match.regions import Region
from onnxdiff.reference.allowances import MOSTLY
from onnxdiff.report.model import Finding, RegionResult, SideName, TrainingErrors


@dataclass
class Rulings:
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
    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    regions: tuple[RegionResult, ...]
    """One for each region, the models' inputs included."""
    in_doubt: bool
    rulings: Rulings
    setup: Setup
    training: TrainingErrors = field(default_factory=TrainingErrors)


def judge_forward(bench: Bench, selection: Selection, progress: Callable[[str], None]) -> Judgement:
    changes = WeightChanges(bench)
    drifts = {region.index: drift.drift(bench, region) for region in bench.regions}
    independent = independent_start(bench, changes) if _outputs_differ(bench, drifts) else None
    setup = Setup(borrow=independent is not None)
    rulings = Rulings()
    for region in bench.regions:
        progress(f"Judging the regions: {region.index / len(bench.regions):.0%}")
        _evaluate(bench, region, setup, selection, rulings)
    progress("Looking for causes")
    _diagnose(bench, changes, setup, rulings)
    sound = set() if independent else _without_fault_behind(bench, rulings)
    amplifiers = drift.amplifiers(bench, drifts, sound)
    for region in amplifiers:
        if not drift.accounted_for(bench, region):
            rulings.unjudged[region.index] = "replaying its calls does not give what they gave in the recorded run"
    findings = [*filter(None, [independent]), *consolidate(bench, dict(sorted(rulings.faults.items())))]
    nonfinite = list(nonfinite_notes(bench))
    if not findings and not rulings.ignored and (side := one_sided(bench)):
        findings.append(_nonfinite_finding(nonfinite, side))
    doubt = any(drift.raises_doubt(bench.regions[index], drifts) for index in rulings.unjudged)
    agreeing = [r for r in bench.regions if rulings.agreeing.get(r.index) and r.index not in rulings.faults]
    blamed = {(side, call.index) for index in rulings.faults for side, call in off_calls(bench, bench.regions[index])}
    notes = [
        *nonfinite,
        *(drift.amplifier_note(bench, r, drifts) for r in amplifiers if r.index not in rulings.unjudged),
        *([] if doubt else drift.output_notes(bench, sound)),
        *_silent_differences(bench, changes, agreeing, rulings, setup),
        *latent_notes(bench, agreeing, setup),
        *export_notes(bench, blamed),
        *idle_notes(bench),
    ]
    results = tuple(_result(region, rulings, drifts[region.index]) for region in bench.regions)
    return Judgement(tuple(findings), tuple(distinct(notes)), results, doubt, rulings, setup)


def _outputs_differ(bench: Bench, drifts: dict[int, float | None]) -> bool:
    """Weights with nothing in common can still be one model, with its channels in another order."""
    ends = [drifts[region.index] for region in bench.regions if region.a.output in bench.graphs["a"].outputs]
    return any(gap is None or gap > 1e-4 for gap in ends)


def _evaluate(bench: Bench, region: Region, setup: Setup, selection: Selection, rulings: Rulings) -> None:
    if selection.leaves_out(bench, region):
        rulings.ignored.add(region.index)
        return
    try:
        if draws_freely(region):
            finding = distribution_finding(bench, region)
        elif is_identical(bench, region, setup):
            finding, rulings.agreeing[region.index], rulings.excess[region.index] = None, True, 0.0
        else:
            finding = dropout_finding(bench, region)
            outcome = bench.compare(region, setup)
            if outcome.agrees and outcome.deviation and outcome.deviation.vacuous > MOSTLY:
                raise NotEvaluable("rounding alone could change its result entirely")
            rulings.agreeing[region.index] = outcome.agrees
            if outcome.deviation:
                rulings.excess[region.index] = outcome.deviation.excess
    except NotEvaluable as error:
        rulings.unjudged[region.index] = str(error)
        return
    if finding:
        rulings.faults[region.index] = finding


def _diagnose(bench: Bench, changes: WeightChanges, setup: Setup, rulings: Rulings) -> None:
    cleared: set[tuple[SideName, int]] = {
        (side, call.index)
        for index, agrees in rulings.agreeing.items()
        for side in SIDES
        for call in bench.regions[index].cone(side).calls
        if agrees
    }
    diagnosis = Diagnosis(bench, changes, setup, cleared)
    settled: set[int] = set()
    attempts = MergeAttempts(bench, rulings.agreeing, setup)
    for index, agrees in rulings.agreeing.items():
        region = bench.regions[index]
        if not agrees and index not in settled and (group := attempts.cancelling(region)):
            rulings.merged.append(group)
            settled |= group
        if index in rulings.faults:
            continue
        finding = None if agrees or index in settled else diagnosis.of_differing(region)
        if finding := finding or (None if index in settled and not agrees else diagnosis.of_agreeing(region)):
            rulings.faults[index] = finding


def _without_fault_behind(bench: Bench, rulings: Rulings) -> set[int]:
    """The regions whose recorded values can only be apart by rounding."""
    merged = {index for group in rulings.merged for index in group}
    clean: set[int] = set()
    for region in bench.regions:
        random = any(call.random for side in SIDES for call in region.cone(side).calls)
        known = region.index in rulings.agreeing and region.index not in rulings.faults and not random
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
    bench: Bench, changes: WeightChanges, agreeing: Sequence[Region], rulings: Rulings, setup: Setup
) -> Iterator[Finding]:
    for region in [] if setup.borrow else agreeing:
        if (unequal := bench.unequal_weights(region)) and line_up(bench, region).same_spelling:
            note = weights_finding(changes, region, unequal, None)
            yield replace(note, message=f"{note.message} This input does not show it.")
    for group in rulings.merged:
        a, b = line_up(bench, bench.regions[min(group)]).suspects()
        message = "The two sides differ here, but the calls after it cancel the difference, at least on this input."
        yield Finding("definition", message, place_of(a), place_of(b), kind="cancelled", region=min(group))


def _result(region: Region, rulings: Rulings, gap: float | None) -> RegionResult:
    a, b = (tuple(call.place for call in region.cone(side).calls) for side in SIDES)
    measured = RegionResult(a, b, "rounding", rulings.excess.get(region.index), gap)
    if fault := rulings.faults.get(region.index):
        return replace(measured, result=fault.cause)
    if region.index in rulings.unjudged:
        return replace(measured, result="not judged", reason=rulings.unjudged[region.index])
    return replace(measured, result="ignored") if region.index in rulings.ignored else measured
