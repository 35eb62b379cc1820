"""The pipeline of `compare` for a distributed job: join its ranks, compare as usual, and judge the reduction."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxdiff.commands import compare
from onnxdiff.commands.joining import named
from onnxdiff.commands.options import Request
from onnxdiff.commands.series import Step, compare_steps, run_series, stored_mode
from onnxdiff.commands.weights import load_weights
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import CALLS, GRADIENTS, Agrees, Claim, Differs, Observable
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import SIDES, Finding, SideName, SideSummary, opposite
from onnxdiff.core.result import Result, doubted
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.errors import OnnxdiffError
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.weights import pair_weights
from onnxdiff.ranks.batches import same_inputs
from onnxdiff.ranks.findings import on_side, with_ranks
from onnxdiff.ranks.job import Batch, batches_in
from onnxdiff.ranks.parts import Part
from onnxdiff.ranks.ragged import is_ragged, judge_ends
from onnxdiff.sides.capture_side import StoredSide, inputs_of
from onnxdiff.sides.opening import open_sides
from onnxdiff.storage.reading import StoredCapture, read_capture
from onnxdiff.verify.gradients.given import GIVEN, SameSamples, verify_given, verify_given_alone
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.stored import verify_stored_steps
from onnxdiff.verify.verdict import expected

_LATER = Observable("update", "the steps after the ranks' fault")


def run_loops(request: Request) -> Result:
    """Two series. They are compared call by call, unless one divides its batches into more pieces."""
    a, b = (next(batches_in(each.model.path), (None, None))[1] for each in request.subjects.values())
    if a and b and a.size != b.size and not same_inputs(a.calls[0][0], b.calls[0][0]):
        return run_job(request)
    return run_series(request)


def run_job(request: Request) -> Result:
    job: SideName = "a" if request.subjects["a"].kind == "job" else "b"
    other = request.subjects[opposite(job)]
    request.progress("Reading the ranks")
    own = dict(batches_in(request.subjects[job].model.path))
    if request.options.train and not next(iter(own.values())).first.options.train:
        raise OnnxdiffError(f"{request.subjects[job].name} was recorded in eval mode. Leave out --train.")
    with scratch_folder() as scratch:
        if other.kind in ("job", "series"):
            theirs = dict(batches_in(other.model.path))
        elif other.kind == "capture":
            stored = read_capture(other.model.path)
            key = next((key for key in own if key[0] == stored.options.update), next(iter(own)))
            theirs = {key: Batch([[Part(stored, (0,))]])}
        else:
            first, *later = own.values()
            return _against_model(request, job, first, scratch) + _uncompared(request, job, later)
        runs = {job: own, opposite(job): theirs}
        if not (pairs := [{side: runs[side][key] for side in SIDES} for key in own if key in theirs]):
            raise OnnxdiffError(
                f"{' and '.join(request.names)} have no optimizer step in common. Record the same steps of both."
            )
        for side in SIDES:
            if pairs[0][side].repeats_samples(pairs[0][opposite(side)]):
                return _same_samples(request, pairs[0], side)
        result = compare_steps(request, _steps(request, job, pairs, scratch))
    for side in SIDES:
        result += _uncompared(request, side, [x for key, x in runs[side].items() if key not in runs[opposite(side)]])
    return result


def _same_samples(request: Request, batches: Mapping[SideName, Batch], side: SideName) -> Result:
    """Nothing else can be compared then."""
    last = batches[side].calls[-1]
    update = last[0].capture.update
    witness = SameSamples(side, len(last), (update.backward or update.place) if update else None)
    result = Result((Claim((GIVEN,), Differs(witness), "backward"),), asked=(CALLS,))
    return _diagnosed(request, result, {each: batches[each].first for each in SIDES})


def _steps(request: Request, job: SideName, pairs: list[dict[SideName, Batch]], scratch: Path) -> Iterator[Step]:
    for batches in pairs:
        # The run with fewer pieces shows how the other's are to be put together.
        plain, split = sorted(SIDES, key=lambda side: batches[side].size)
        if any(map(is_ragged, batches.values())):
            stored, ends = judge_ends(batches, split, scratch)
            yield Step(batches[job].number, stored["a"], stored["b"], judge=partial(_by_weights, request, ends))
            continue
        parts = {plain: batches[plain].joined(None, scratch)}
        parts[split] = batches[split].joined(parts[plain].capture, scratch)
        # Behind a fault of the ranks the replicas drift apart, which would be found again in each later step.
        stops = batches is not pairs[-1] and any(map(_is_faulty, parts.values()))
        amended = partial(_amended, request, batches, parts, split, stops)
        yield Step(batches[job].number, parts["a"].stored, parts["b"].stored, amended)
        if stops:
            return


def _is_faulty(part: Part) -> bool:
    """Whether joining showed a fault, or had to weigh the pieces anew."""
    summed = part.capture.update and part.capture.update.accumulation
    return part.result.differs or bool(summed and min(summed.scales) != max(summed.scales))


def _by_weights(request: Request, ends: Result, a: StoredCapture, b: StoredCapture) -> Result:
    """The way from the weights' gradients to the new weights, for runs whose calls cannot be paired."""
    runs = {side: Evaluator(each.capture, each.audits) for side, each in zip(SIDES, (a, b), strict=True)}
    graphs = {side: Graph(run.capture, run.capture.outputs.values()) for side, run in runs.items()}
    models = ModelPair(runs, graphs, (), pair_weights(graphs["a"], graphs["b"], request.options.pairs).pairs, ())
    result = ends + Result(asked=(GIVEN,)) + verify_given(models, ends)
    if stored_mode(a, b).steps:
        result += verify_stored_steps(models, faulty=result.differs)
    return _diagnosed(request, result, {"a": a, "b": b})


def _diagnosed(request: Request, result: Result, stored: Mapping[SideName, StoredCapture]) -> Result:
    sides = {side: SideSummary(request.subjects[side].name, stored[side].capture.environment) for side in SIDES}
    return replace(result.diagnosed(diagnose(result)), sides=sides)


def _amended(
    request: Request,
    batches: Mapping[SideName, Batch],
    parts: Mapping[SideName, Part],
    split: SideName,
    stops: bool,
    result: Result,
) -> Result:
    for side in SIDES:
        result = _with_ranks(result, parts[side], side, partial(getattr, parts[opposite(side)], "capture"))
    if stops:
        message = "The later steps were not compared, since the fault in this one changes the weights."
        result += doubted(_LATER, Finding("unexplained", message, phase="step"))
    if not all(batch.has_gradients for batch in batches.values()):
        message = "Only one run holds gradients, so only the forward pass was compared."
        lone = any(batch.has_gradients for batch in batches.values())
        return result + Result(notes=(Finding("unexplained", message, phase="backward"),) if lone else ())
    result = expected(Mode(backward=True)) + Result(asked=(GIVEN,)) + result
    plain = opposite(split)
    if _gradients_agree(result) and request.subjects[plain].kind == "capture" and not parts[plain].capture.update:
        return result + verify_given_alone(parts[split].capture)
    return result


def _against_model(request: Request, job: SideName, batch: Batch, scratch: Path) -> Result:
    options, name = request.options, opposite(job)
    subject, inputs = request.subjects[name], inputs_of(replace(batch.first, inputs=batch.inputs()))
    backward = options.backward or (batch.has_gradients and not subject.kind)
    request = replace(request, inputs=inputs, mode=Mode(batch.first.options.train, backward, options.steps))
    with open_sides(
        {name: subject},
        inputs,
        verbose=options.verbose,
        mode=request.mode,
        timeout=options.timeout,
        max_memory=options.max_memory,
        keeper=request.keeper,
    ) as (side,):
        loaded = load_weights({name: side}, options, inputs)
        request.progress("Joining the ranks")
        part = batch.joined(side.trace(), scratch)
        sides = {each: StoredSide(part.stored) if each == job else side for each in SIDES}
        # Behind a fault of the ranks the joined run holds no gradients.
        mode = request.mode if part.capture.gradients is not None else Mode(request.mode.train)
        result = expected(request.mode) + compare.run(sides, replace(request, mode=mode)).result
        result = _with_ranks(result, part, job, side.trace)
    result += Result(asked=(GIVEN,) if backward else ())
    if _gradients_agree(result):
        result += verify_given_alone(part.capture)
    return result + loaded


def _with_ranks(result: Result, part: Part, side: SideName, other: Callable[[], Capture]) -> Result:
    named = with_ranks(result, part, side, other()) if result.differs else result
    return named + on_side(part.result, side)


def _gradients_agree(result: Result) -> bool:
    statuses = [claim.status for claim in result.claims if GRADIENTS in claim.about]
    return bool(statuses) and all(isinstance(status, Agrees) for status in statuses)


def _uncompared(request: Request, side: SideName, batches: list[Batch]) -> Result:
    if not batches:
        return Result()
    steps = named("step", [each.number for each in batches])
    message = f"Only {request.subjects[side].name} has {steps}, which could not be compared."
    return Result(notes=(Finding("unexplained", message),))
