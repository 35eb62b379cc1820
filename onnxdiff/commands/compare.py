"""The pipeline of `compare`: record, audit, match, judge."""

import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxdiff.commands.deployed import deployment, in_float, with_deployment
from onnxdiff.commands.initial import compare_initialisation
from onnxdiff.commands.options import Finished, Request
from onnxdiff.commands.saving import Saving
from onnxdiff.commands.trials import Compare, can_start_early, followed_up
from onnxdiff.conversion.entries import entries_of
from onnxdiff.conversion.further_runs import output_gaps
from onnxdiff.conversion.namesakes import namesakes
from onnxdiff.conversion.plan import Plan, plan_for
from onnxdiff.conversion.stated import stated_formulas
from onnxdiff.conversion.unsynced import without_blame
from onnxdiff.core.capture import Capture
from onnxdiff.core.files import shown_path
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import LOSS, Mode
from onnxdiff.core.regions import Region
from onnxdiff.core.report import OTHER_SHAPES, SIDES, Finding, SideName, SideSummary
from onnxdiff.core.result import Result, claimed
from onnxdiff.diagnose.coverage import coverage_of, crossed_names
from onnxdiff.diagnose.details import region_details, source_lines
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.diagnose.gaps import measured_gaps
from onnxdiff.diagnose.kernel_names import with_kernel_names
from onnxdiff.diagnose.notes.exact import exact_notes
from onnxdiff.diagnose.notes.forward import forward_notes
from onnxdiff.diagnose.notes.settings import mode_notes, setting_notes
from onnxdiff.errors import OnnxdiffError
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.failure import loose_ends
from onnxdiff.match.outputs import OutputPair, pair_outputs
from onnxdiff.match.readouts import pair_readouts
from onnxdiff.match.walk import find_regions
from onnxdiff.reference import tolerances
from onnxdiff.reference.whole_graph import save_whole_graph
from onnxdiff.reproducers.writing import write_reproducers
from onnxdiff.sides.auditing import allow_raising, audited, narrow
from onnxdiff.sides.side import Side, both
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.failure import Stop, stop_of, verify_stop
from onnxdiff.verify.forward import Forward, verify_forward
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.gradients.capturing import with_gradients_like
from onnxdiff.verify.literals import verify_literals
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outputs import verify_outputs
from onnxdiff.verify.padding import named_padding
from onnxdiff.verify.phases import as_changes, verify_training
from onnxdiff.verify.repeats import verify_repeats
from onnxdiff.verify.selection import Selection, check_selection
from onnxdiff.verify.trials.respellings import cleared
from onnxdiff.verify.trials.running import Trials
from onnxdiff.verify.trials.runs import TrialRuns
from onnxdiff.verify.trials.stored import verify_stored_trials
from onnxdiff.verify.trials.weights import constant_weights
from onnxdiff.verify.verdict import expected


def run(sides: Mapping[SideName, Side], request: Request) -> Finished:
    options, progress, (a, b) = request.options, request.progress, sides.values()
    audit = partial(audited, on_demand=bool(options.only))
    for each_side in (b, a) if options.only else ():
        # A sync pairs all the weights, by the exports of the calls around them.
        narrow(each_side, () if options.sync_weights or options.save_onnx else options.only)

    def first_of_a() -> Capture:
        allow_raising(a)
        return a.trace(briefly=True) if options.sync_weights else a.capture()

    run_b = None
    if options.one_at_a_time:
        progress("Running and auditing side b")
        b.spill()
        run_b = audit(b, b.capture())
        progress("Loading and running side a")
        capture_a, capture_b = first_of_a(), run_b.capture
    else:
        progress("Running and exporting both models")
        capture_a, capture_b = both(first_of_a, b.capture)
    if _only_one_has_a_loss(capture_a, capture_b):
        raise OnnxdiffError("Only one side has a loss. Give both a loss(output, label), or neither.")
    mode, selection = request.mode, Selection(options.ignore, options.only)
    check_selection(capture_a, capture_b, options.pairs, selection)

    stated = None
    if options.weight_map:
        stated = stated_formulas(options.weight_map, entries_of(a, capture_a), entries_of(b, capture_b), capture_b)

    def plan_of(own: Capture, other: Capture, *, fold: bool = not (mode.train or mode.differentiates)) -> Plan:
        return plan_for(*_graphs(own, other, _compared(own, other)), options.pairs, fold=fold, stated=stated)

    capture_a, capture_b = in_float(sides, capture_a, capture_b, plan_of)
    initial, plan = Result(), Plan()
    if options.init and not capture_a.failure:
        unfolded = plan_of(capture_a, capture_b, fold=False)
        initial = compare_initialisation((a, b), capture_a, capture_b, unfolded, selection)

    def synced(trace: Capture) -> Capture:
        nonlocal plan
        plan = plan_of(trace, capture_b)
        a.load_weights(_with_progress(plan.weights(trace, capture_b), progress))
        progress("Running side a with the new weights")
        capture = a.capture()
        if capture.failure or trace.failure:  # With the new weights it may get further.
            return synced(capture) if trace.failure and len(capture.calls) > len(trace.calls) else capture
        # One sample can take another path than the batch, and reach other weights.
        other_path = _input_shapes(trace) != _input_shapes(capture) and trace.places != capture.places
        return synced(capture) if other_path else capture

    def synced_by_name(capture: Capture) -> Capture:
        """The structure cannot tell two like branches apart. Where it fails, the names get a try, and a run decides."""
        nonlocal stated
        if stated or options.pairs or capture.failure or (before := _gap(capture, capture_b)) <= tolerances.TRIAL:
            return capture
        alike = capture.environment.get("framework") == capture_b.environment.get("framework")
        named = namesakes(entries_of(a, capture), entries_of(b, capture_b), capture, alike=alike)
        if named.items() <= plan.formulas(capture, capture_b).items():
            return capture
        stated = named
        capture = synced(capture)
        if not capture.failure and _gap(capture, capture_b) < before / tolerances.CLEARED:
            return capture
        stated = None
        return synced(capture)

    capture_a = synced_by_name(synced(capture_a)) if options.sync_weights else capture_a

    def evaluated(own: Capture, other: Capture, run_b: Evaluator | None = None) -> tuple[Evaluator, Evaluator]:
        progress("Auditing every call against ONNX Runtime")
        runs = both(lambda: audit(a, own), lambda: run_b or audit(b, other))
        if not mode.differentiates or own.failure:
            return runs
        return with_gradients_like(a, runs[0], runs[1].capture), with_gradients_like(b, runs[1], runs[0].capture)

    def compare_again(changed: Request) -> Finished:
        own, other = both(a.capture, b.capture)
        again = plan_of(own, other) if options.sync_weights else None
        # A trial can reach weights that the given input did not, and that the sync has left as they were.
        reached = {name for call in capture_a.calls for name in call.inputs}
        weights = again.weights(own, other) if again else {}
        if new := {name: weights[name] for name in weights if name not in reached}:
            a.load_weights(new)
            own = a.capture()
        found = compare_runs(*evaluated(own, other), replace(changed, settled=None), sides, again)
        return replace(found, result=without_blame(found.result, *again.unsynced)) if again else found

    if capture_a.failure:
        finished = compare_runs(*evaluated(capture_a, capture_b, run_b), request, plan=plan)
        return replace(finished, result=plan.added_to(finished.result) + _not_written(request))
    deployed = deployment(sides, {"a": capture_a, "b": capture_b}, request)
    runs = evaluated(capture_a, capture_b, run_b)
    with ExitStack() as meanwhile:
        finished = compare_runs(*runs, request, sides, plan, compare_again, meanwhile=meanwhile)
    finished = replace(finished, result=with_deployment(finished.result, deployed))
    notes = mode_notes(*(each.model for each in request.subjects.values()), mode=mode)
    if options.save_weights or options.save_map:
        saving = Saving((a, b), (runs[0].capture, runs[1].capture), request, plan_of)
        finished = replace(finished, with_saved_weights=saving.added_to)
    if options.save_onnx:
        progress("Writing the ONNX graphs")
        for side, each in zip(SIDES, runs, strict=True):
            save_whole_graph(each.capture, options.save_onnx / f"{side}.onnx")
    return replace(finished, result=plan.added_to(finished.result) + initial + Result(notes=tuple(notes)))


def _only_one_has_a_loss(a: Capture, b: Capture) -> bool:
    if a.failure:  # A run that raised earlier does not tell whether it has one.
        return a.failure.in_loss and LOSS not in b.outputs
    return (LOSS in a.outputs) != (LOSS in b.outputs)


def _not_written(request: Request) -> Result:
    options = request.options
    paths = [shown_path(path) for path in (options.save_weights, options.save_map, options.save_onnx) if path]
    notes = (Finding("unexplained", f"{path} was not written, since side a raises.") for path in paths)
    return Result(notes=tuple(notes))


def compare_runs(
    a: Evaluator,
    b: Evaluator,
    request: Request,
    sides: Mapping[SideName, Side] | None = None,
    plan: Plan | None = None,
    compare_again: Compare | None = None,
    on_trial: Mapping[SideName, Side] | None = None,
    meanwhile: ExitStack | None = None,
) -> Finished:
    """Without `sides`, nothing is asked of the models that the evaluators cannot do. `plan` is that of the sync.

    With `compare_again`, the whole models get trials too. `on_trial` has those that run a capture's, if not `sides`.
    The trials may run beside the judge until `meanwhile` closes.
    """
    options, progress, sides = request.options, request.progress, sides or {}
    a = request.settled.counting(a) if request.settled else a
    stored = a.capture.gradients is not None and b.capture.gradients is not None
    mode = request.mode if sides else Mode(request.mode.train, backward=stored)
    selection, outputs = Selection(options.ignore, options.only), _compared(a.capture, b.capture)
    progress("Matching the graphs")
    graphs = _graphs(a.capture, b.capture, outputs)
    plan = plan or Plan()
    pairing, absorbed = plan.pairing(*graphs, options.pairs), plan.absorbed(graphs[1])

    def paired(regions: Sequence[Region]) -> ModelPair:
        return ModelPair(
            {"a": a, "b": b}, dict(zip(SIDES, graphs, strict=True)), regions, pairing.pairs, outputs, absorbed
        )

    def matched(cuts: Mapping[str, str]) -> ModelPair:
        # A wrong export can make the matcher choose poorly, but no choice hides a fault.
        evaluators = a.assuming("clean"), b.assuming("clean")
        return paired(find_regions(*graphs, evaluators, pairing, outputs, options.pairs, cuts, progress))

    def trial_runs(fresh: FreshExperiments) -> TrialRuns:
        weights = constant_weights(fresh, plan.apart[0] | plan.apart[1])
        return TrialRuns(sides, fresh.models, request.inputs, weights, backward=mode.differentiates)

    # Two models that do not fit in memory together leave no room for more runs.
    wanted = options.trials and not (options.only or options.one_at_a_time)
    has_trials, early = compare_again and wanted and all(side.replays for side in sides.values()), None
    if has_trials and meanwhile and can_start_early(sides, a.capture, b.capture, outputs, request):
        early = trial_runs(FreshExperiments(Experiment(paired(()))))
        meanwhile.enter_context(early.running_early(other_shapes=OTHER_SHAPES not in options.allow))

    models = matched({})
    if stop := stop_of(models):
        outputs = stop.compared(models)
    if (cuts := selection.borders(models)) or (stop and outputs):
        models = matched(cuts)

    where = None if options.where is None else named_padding(b.capture, options.where)
    forward = verify_forward(models, selection, progress, where, request.settled)
    if stop:
        return _up_to_the_error(forward, stop, request)
    trials = Trials(early or trial_runs(forward.fresh), forward, progress) if has_trials else None
    with tempfile.TemporaryDirectory(prefix="onnxdiff-", ignore_cleanup_errors=True) as scratch:
        result = expected(mode, repeats=bool(options.repeat and sides))
        result += verify_training(forward, sides, mode, selection, Path(scratch), progress)
        result += verify_outputs(models, selection)
        result += claimed(*verify_literals(models, result, selection))
        for name, side in sides.items() if options.repeat else ():
            progress(f"Repeating the calls of side {name}")
            result += verify_repeats(side, models.sides[name], name, options.repeat, selection)
        if options.reference:
            result = as_changes(result)
        result = cleared(result, models, trials) if trials else result
        progress("Looking for causes")
        result = _described(forward, result, request) + measured_gaps(models, where, trials)
    result = with_kernel_names(result, sides, {"a": a.assuming("opaque"), "b": b.assuming("opaque")})
    result = _with_details(forward, result, request)
    finished = Finished(result, lambda left, folder: write_reproducers(forward, left, folder, progress, sides))
    if trials and compare_again:
        return followed_up(finished, trials, sides, request, compare_again)
    if not wanted or result.differs or options.ignore or where:
        return replace(finished, result=replace(result, trials=()))
    other_shapes = OTHER_SHAPES not in options.allow
    kept = verify_stored_trials(models, on_trial or sides, synced=options.sync_weights, other_shapes=other_shapes)
    return replace(finished, result=result + kept)


def _up_to_the_error(forward: Forward, stop: Stop, request: Request) -> Finished:
    """A run that raised has no outputs, and so no gradients and no trials."""
    result = _described(forward, forward.result + verify_stop(forward, stop), request)
    result = _with_details(forward, result + measured_gaps(forward.models, None), request)
    return Finished(result, lambda left, folder: write_reproducers(forward, left, folder, request.progress, {}))


def _with_details(forward: Forward, result: Result, request: Request) -> Result:
    """The terminal needs only the source lines."""
    if request.options.details:
        return replace(result, details=region_details(forward, result))
    return replace(result, details={"sources": source_lines(result, forward.models.sides)})


def _described(forward: Forward, result: Result, request: Request) -> Result:
    """With its findings, notes and counts, and with the regions numbered as the report shows them."""
    models, options = forward.models, request.options
    a, b = (models.sides[side].capture for side in SIDES)
    notes = [*setting_notes(a, b), *forward_notes(forward, result), *result.notes]
    if options.exact:
        notes += exact_notes(forward)
    if options.sync_weights:
        notes += crossed_names(models)
    position = {region.index: place for place, region in enumerate(forward.shown)}
    result = replace(result.diagnosed(diagnose(result, forward)), notes=tuple(notes)).renumbered(position.get)
    return replace(
        result,
        regions=tuple(result.regions[index] for index in position),
        coverage=coverage_of(forward, Selection(options.ignore, options.only), synced=options.sync_weights),
        sides={"a": SideSummary(request.names[0], a.environment), "b": SideSummary(request.names[1], b.environment)},
    )


def _with_progress(weights: Mapping[str, np.ndarray], progress: Callable[[str], None]) -> Mapping[str, np.ndarray]:
    class Counted(ChainMap[str, np.ndarray]):
        def __iter__(self) -> Iterator[str]:
            for done, name in enumerate(names := list(weights)):
                progress(f"Copying the weights: {done / len(names):.0%}")
                yield name

    return Counted(cast(Any, weights))


def _gap(a: Capture, b: Capture) -> float:
    return max(output_gaps(a, b).sizes.values(), default=0.0)


def _input_shapes(capture: Capture) -> list[tuple[int, ...]]:
    return [capture.values[name].shape for name in capture.inputs.values()]


def _graphs(a: Capture, b: Capture, outputs: Sequence[OutputPair]) -> tuple[Graph, Graph]:
    if a.failure:
        return Graph(a, loose_ends(a)), Graph(b, b.outputs.values())
    shared = [(pair.a, pair.b) for pair in outputs if pair.a is not None and pair.b is not None]
    return Graph(a, (value for value, _ in shared)), Graph(b, (value for _, value in shared))


def _compared(a: Capture, b: Capture) -> list[OutputPair]:
    if a.failure:
        return []
    outputs = pair_outputs(a, b)
    return [*outputs, *pair_readouts(a, b, outputs)]
