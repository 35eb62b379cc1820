"""The pipeline of `check`: record, audit, and hold the model against what else the options name."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxdiff.commands.deployed import deployment
from onnxdiff.commands.golden import with_golden
from onnxdiff.commands.golden_file import write_golden
from onnxdiff.commands.options import Finished, Request
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import REPEATS, Claim, Differs
from onnxdiff.core.graph import Graph
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.diagnose.details import source_lines
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.diagnose.kernel_names import with_kernel_names
from onnxdiff.diagnose.notes.nonfinite import nonfinite_notes
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.writing import Witnesses, write_call_reproducers
from onnxdiff.sides.auditing import audited, narrow
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.gradients.capturing import with_gradients, with_gradients_like
from onnxdiff.verify.repeats import verify_repeats
from onnxdiff.verify.selection import Selection, check_selection
from onnxdiff.verify.single.backward import check_gradients, check_model_gradients
from onnxdiff.verify.single.compiled import check_compiled
from onnxdiff.verify.single.forward import check_forward, summary
from onnxdiff.verify.single.invariants import broken_invariants
from onnxdiff.verify.trials.stored import with_trials
from onnxdiff.verify.verdict import expected


def run(sides: Mapping[SideName, Side], request: Request) -> Finished:
    options, progress, side, name = request.options, request.progress, sides["a"], request.names[0]
    selection = Selection(options.ignore, options.only)
    if narrowed := bool(options.only and not options.reference):  # A golden run holds every call.
        narrow(side, options.only)
    progress("Running and exporting the model")
    capture = side.capture()
    check_selection(capture, capture, (), selection)
    progress("Auditing every call against ONNX Runtime")
    evaluator = audited(side, capture, on_demand=narrowed)

    result = expected(options.mode, repeats=bool(options.repeat), compiled=options.compiled)
    result += check_forward(evaluator, selection, attempt(broken_invariants, side, evaluator, selection))
    result += summary(evaluator, name, selection)
    deployed = deployment({"a": side}, {"a": capture}, request)
    evaluator = evaluator.assuming("opaque")
    if options.backward:
        result += check_gradients(evaluator, result, progress)
        progress("Running the model's backward pass")
        result += check_model_gradients(side, evaluator, selection)
    if options.repeat:
        progress("Repeating the calls")
        result += verify_repeats(side, evaluator, "a", options.repeat, selection)
    witnesses = _witnesses(result, capture)
    nonfinite = nonfinite_notes(Graph(capture, capture.outputs.values()), "a", evaluator.framework.title)
    result = Result(notes=tuple(nonfinite)) + _at_their_calls(result.diagnosed(diagnose(result)), capture)
    compiled = check_compiled(side, evaluator, options.backend, progress) if options.compiled else Result()
    if options.reference and options.update_reference:
        progress(f"Writing {options.reference}")
        written = evaluator
        with suppress(NotEvaluable):
            written = replace(evaluator, capture=with_gradients(side, capture)) if request.mode.backward else written
        if options.trials and side.replays and options.reference.suffix.lower() != ".onnx":
            written = replace(written, capture=with_trials(side, written.capture, request.inputs))
        note = write_golden(options.reference, written, request.inputs, model=name, mode=request.mode)
        result += Result(notes=(note,))
    elif options.reference:
        stored = request.subjects["b"].kind == "capture" and request.mode.backward
        live = with_gradients_like(side, evaluator, sides["b"].capture()) if stored else evaluator
        result = with_golden(result, live, sides, request)
    # No eager replay launches the kernels of compiled code.
    result = with_kernel_names(result, {"a": side}, {"a": evaluator}) + compiled.diagnosed(diagnose(compiled))
    result += deployed
    result = replace(result, details={"sources": source_lines(result, {"a": evaluator})})
    return Finished(result, partial(_with_reproducers, capture, witnesses, progress))


def _witnesses(result: Result, capture: Capture) -> Witnesses:
    """The first of each fault at each call's place, which is the one that its finding shows."""
    differing = [(x.region, x.status.witness) for x in result.claims if isinstance(x.status, Differs)]
    return {(capture.calls[at].place, witness.fault): witness for at, witness in differing[::-1] if at is not None}


def _at_their_calls(result: Result, capture: Capture) -> Result:
    """Each call is a region. A claim from repeating the calls knows only its place."""
    regions = {call.place: call.index for call in capture.calls}

    def placed(claim: Claim) -> Claim:
        if REPEATS not in claim.about or not (claim.differs and claim.finding and claim.finding.a):
            return claim
        region = regions[claim.finding.a]
        return replace(claim, region=region, finding=replace(claim.finding, region=region))

    return replace(result, claims=tuple(map(placed, result.claims)))


def _with_reproducers(
    capture: Capture, witnesses: Witnesses, progress: Callable[[str], None], result: Result, folder: Path
) -> Result:
    """The findings at single calls come first, so they keep their numbers."""
    at_calls = tuple(x for x in result.claims if x.region is not None and x.region < len(capture.calls))
    notes = write_call_reproducers(replace(result, claims=at_calls), witnesses, folder, progress).notes
    if any(claim.differs and claim not in at_calls for claim in result.claims):
        message = "Only the audit's findings have reproducers: a reference or a compiled model is no call to repeat."
        notes = (*notes, Finding("unexplained", message))
    return replace(result, notes=notes)
