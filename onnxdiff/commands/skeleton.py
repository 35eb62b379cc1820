"""What every command does: validate, open the sides, run its pipeline on each input, waive, and give the verdict."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

from onnxdiff.commands.acceptance.policy import Policy, read_policy
from onnxdiff.commands.joining import joined
from onnxdiff.commands.options import Finished, Request
from onnxdiff.commands.validation import recorded_kind, replaced_files, validate
from onnxdiff.commands.weights import load_weights
from onnxdiff.core.claims import Waived
from onnxdiff.core.grouping import place_key
from onnxdiff.core.inputs import plain
from onnxdiff.core.numpy_types import own_scalar_types
from onnxdiff.core.processes import collecting_seldom
from onnxdiff.core.result import Result
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.model import Report
from onnxdiff.sides.memory import BothDoNotFit
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import mode_for
from onnxdiff.verify.verdict import observations, verdict_of


@own_scalar_types()
@collecting_seldom()
def execute(request: Request) -> Result:
    policy = read_policy(request.options.allow, request.options.accept)
    validate(request)
    if request.command == "search":
        from onnxdiff.commands.search import run_search  # It needs SciPy.

        return run_search(request, policy)
    if request.options.patch:
        from onnxdiff.commands.patch import with_patch  # It needs libcst.

        return with_patch(request, partial(_run_within_memory, policy=policy), report_of)
    return _run_within_memory(request, policy)


def _run_within_memory(request: Request, policy: Policy) -> Result:
    with suppress(BothDoNotFit):
        return _run(request, policy)
    request.progress("Both models do not fit in memory: starting again, with one at a time")
    return _run(replace(request, options=replace(request.options, one_at_a_time=True)), policy)


def report_of(result: Result) -> Report:
    regions = list(result.regions)
    positions = {place_key(finding): position for position, finding in enumerate(result.findings)}
    for claim in result.claims:
        # A difference that was accepted or allowed still shows in its region.
        found = claim.differs or (isinstance(claim.status, Waived) and claim.finding)
        if found and claim.region is not None and regions[claim.region].result in ("rounding", "not judged"):
            cause = claim.finding.cause if claim.finding else "unexplained"
            position = positions.get(place_key(claim.finding)) if claim.finding and claim.differs else None
            regions[claim.region] = replace(regions[claim.region], result=cause, reason=None, finding=position)
    results = [region.result for region in regions]
    unjudged, ignored, more = results.count("not judged"), results.count("ignored"), result.coverage
    coverage = replace(
        more,
        regions=len(results) + more.regions,
        judged=len(results) - unjudged - ignored,
        not_judged=unjudged,
        ignored=ignored + more.ignored,
    )
    said = result.findings, result.all_notes, coverage, tuple(regions), result.sides, result.steps, result.details
    gaps = result.output_gaps, result.layer_gaps
    return Report(verdict_of(result), *said, observations(result), *gaps, result.trials, result.patch)


def _run(request: Request, policy: Policy) -> Result:
    if kind := recorded_kind(request):
        from onnxdiff.commands.distributed import run_job, run_loops  # They need onnx and pydantic.
        from onnxdiff.commands.series import run_log

        return policy.apply({"log": run_log, "series": run_loops, "job": run_job}[kind](request))
    request, options = _with_stored_settings(request), request.options
    with open_sides(
        request.subjects,
        request.inputs,
        timeout=options.timeout,
        max_memory=options.max_memory,
        verbose=options.verbose,
        mode=request.mode,
        one_at_a_time=options.one_at_a_time,
        outputs=replaced_files(request),
        keeper=request.keeper,
    ) as opened:
        request.progress("Loading the models" if len(opened) > 1 else "Loading the model")
        # The pipeline and its libraries are imported only now, while the workers import their frameworks.
        pipeline = import_module(f"onnxdiff.commands.{request.command}").run
        sides = dict(zip(request.subjects, opened, strict=True))
        loaded = load_weights(sides, options, request.inputs)
        runs: dict[str, Finished] = {}
        for name, inputs in request.samples.items():
            try:
                for side in opened:
                    side.use_inputs(inputs)
                runs[name] = pipeline(sides, replace(request, inputs=inputs))
            except OnnxdiffError as error:
                raise OnnxdiffError(f"{name}: {error}") from error
        last = next(reversed(runs.values())) if runs else pipeline(sides, request)
        result = joined({name: x.result for name, x in runs.items()}, "input") if runs else last.result
        result = policy.apply(result + loaded)
        request.look_at(sides)
        result = last.with_reproducers(result, options.reproducers) if options.reproducers else result
        return last.with_saved_weights(result)


def _with_stored_settings(request: Request) -> Request:
    """A golden run becomes side b. One that is being updated keeps its inputs and its mode."""
    subjects, golden, options = dict(request.subjects), request.golden, request.options
    inputs = next(iter(request.samples.values()), request.inputs)
    if golden and not options.update_reference:
        subjects["b"] = golden
    captures = list(subjects.values())
    if golden and options.update_reference:
        kept = not (inputs.args or inputs.kwargs) and golden.kind == "capture" and golden.model.path.exists()
        if source := subjects["a"] if subjects["a"].kind == "capture" else golden if kept else None:
            from onnxdiff.sides.capture_side import inputs_of  # Both need pydantic and onnx.
            from onnxdiff.storage.reading import read_capture

            inputs, captures = inputs_of(read_capture(source.model.path)), [source]
    return replace(request, subjects=subjects, inputs=plain(inputs), mode=mode_for(captures, options.mode))
