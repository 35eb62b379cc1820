"""The pipeline of `check`: record, audit, and hold the model against what else the options name."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxdiff.commands.golden import with_golden
from onnxdiff.commands.golden_file import write_golden
from onnxdiff.commands.options import Finished, Request
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result, expected
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.consolidation import distinct
from onnxdiff.judge.details import source_lines
from onnxdiff.judge.devices.kernels import with_kernel_names
from onnxdiff.judge.devices.repeats import judge_repeats
from onnxdiff.judge.selection import Selection, check_selection
from onnxdiff.judge.single.backward import check_gradients, check_model_gradients
from onnxdiff.judge.single.compiled import check_compiled
from onnxdiff.judge.single.forward import check_forward, summary
from onnxdiff.judge.training.live_gradients import with_gradients, with_gradients_like
from onnxdiff.reproducers.writing import write_check_reproducers
from onnxdiff.sides.auditing import audited, narrow
from onnxdiff.sides.side import Side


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
    result += check_forward(evaluator, selection) + summary(evaluator, name, selection)
    evaluator = evaluator.assuming("opaque")
    if options.backward:
        result += check_gradients(evaluator, result, progress)
        progress("Running the model's backward pass")
        result += check_model_gradients(side, evaluator, selection)
    if options.repeat:
        progress("Repeating the calls")
        result += _at_new_calls(judge_repeats(side, evaluator, "a", options.repeat, selection), result)
    result = replace(result, findings=tuple(distinct(result.findings)))
    if options.compiled:
        result += check_compiled(side, evaluator, options.backend, progress)
    if options.reference and options.update_reference:
        progress(f"Writing {options.reference}")
        written = evaluator
        with suppress(NotEvaluable):
            written = replace(evaluator, capture=with_gradients(side, capture)) if request.mode.backward else written
        note = write_golden(options.reference, written, request.inputs, model=name, mode=request.mode)
        result += Result(notes=(note,))
    elif options.reference:
        stored = request.subjects["b"].kind == "capture" and request.mode.backward
        live = with_gradients_like(side, evaluator, sides["b"].capture()) if stored else evaluator
        result = with_golden(result, live, sides["b"], request)
    result = with_kernel_names(result, {"a": side}, {"a": evaluator})
    result = replace(result, details={"sources": source_lines(result, {"a": evaluator})})
    return Finished(result, partial(_with_reproducers, evaluator, progress))


def _at_new_calls(repeats: Result, so_far: Result) -> Result:
    """A call that its audit has made a finding already only gets a note."""
    regions = {region.a[0]: index for index, region in enumerate(so_far.regions)}
    known = {finding.a for finding in so_far.findings if finding.phase == "forward"}
    findings = tuple(replace(x, region=regions[x.a]) for x in repeats.findings if x.a and x.a not in known)
    return replace(repeats, findings=findings, notes=(*repeats.notes, *(x for x in repeats.findings if x.a in known)))


def _with_reproducers(side: Evaluator, progress: Callable[[str], None], result: Result, folder: Path) -> Result:
    """The findings at single calls come first, so they keep their numbers."""
    at_calls = tuple(x for x in result.findings if x.region is not None and x.region < len(side.capture.calls))
    notes = write_check_reproducers(side, replace(result, findings=at_calls), folder, progress).notes
    if len(at_calls) < len(result.findings):
        message = "Only the audit's findings have reproducers: a reference or a compiled model is no call to repeat."
        notes = (*notes, Finding("unexplained", message))
    return replace(result, notes=notes)
