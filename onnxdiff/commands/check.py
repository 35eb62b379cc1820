"""The pipeline of `check`: capture, audit, report. Each phase gives a `Part`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.commands.check_plan import Check
from onnxdiff.commands.golden import compare_with_golden, with_drift
from onnxdiff.commands.golden_file import write_golden
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Coverage, Finding, RegionResult, Report, SideSummary
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.details import source_details
from onnxdiff.judge.devices.kernels import with_kernel_names
from onnxdiff.judge.devices.repeats import repeat_notes
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.single.backward import with_gradients
from onnxdiff.judge.single.forward import check_forward
from onnxdiff.judge.single.own_backward import check_own_backward
from onnxdiff.judge.single.part import Part
from onnxdiff.match.selection import check_selection
from onnxdiff.sides.side import Side


def check_sides(sides: Sequence[Side], plan: Check, mode: Mode, progress: Callable[[str], None]) -> Report:
    """`sides` are the model and any reference. They run in `mode`, which a capture adds to what the plan asks for."""
    side, name = sides[0], plan.model.name
    progress("Running and exporting the model")
    capture = side.capture()
    check_selection(capture, capture, (), Selection(only=plan.only))
    progress("Auditing every call against ONNX Runtime")
    evaluator = Evaluator(capture, side.audit(), side.replay)
    own = check_forward(evaluator, plan.only)
    if plan.mode.backward:
        own = with_gradients(own, evaluator, side.differentiate, progress)
        if not plan.only and not plan.model.kind:
            progress("Running the model's backward pass")
            own = own.overlaid(check_own_backward(side, capture))
    if plan.repeat:
        progress("Repeating the calls")
        own = own.overlaid(_unsteady(repeat_notes(side, evaluator, "a", plan.repeat), own))
    if plan.compiled:
        from onnxdiff.judge.single.compiled import check_compiled

        own += check_compiled(side, evaluator, plan.backend, progress)
    if plan.reference and plan.update_reference:
        progress(f"Writing {plan.reference}")
        own += Part(notes=(write_golden(plan.reference, evaluator, plan.inputs, model=name, mode=mode),))
    if plan.reference and not plan.update_reference:
        names = name, str(plan.reference)
        added, compared = compare_with_golden(
            evaluator, sides[1], own, names=names, train=mode.train, only=plan.only, progress=progress
        )
        report = _two_sided(report_of([with_drift(own, added.regions), added], evaluator, name), compared)
    else:
        report = report_of([own], evaluator, name)
    report = plan.policy.apply(report)
    if plan.reproducers:
        report = _with_reproducers(report, evaluator, plan.reproducers, progress)
    report = with_kernel_names(report, {"a": side}, {"a": evaluator})
    # The reference's lines are those of an older file.
    return replace(report, details=source_details(replace(x, b=None) for x in (*report.findings, *report.notes)))


def report_of(parts: Sequence[Part], side: Evaluator, name: str) -> Report:
    whole = sum(parts, Part())
    return Report(
        "mismatch" if whole.findings else "inconclusive" if any(x.kind == DOUBT for x in whole.notes) else "match",
        whole.findings,
        whole.notes,
        coverage_of(whole.regions, side),
        whole.regions,
        {"a": SideSummary(name, side.capture.environment)},
    )


def coverage_of(regions: Sequence[RegionResult], side: Evaluator) -> Coverage:
    results = [region.result for region in regions]
    return Coverage(
        regions=len(regions),
        judged=len(regions) - results.count("not judged") - results.count("ignored"),
        not_judged=results.count("not judged"),
        ignored=results.count("ignored"),
        calls={"a": len(side.capture.calls)},
        opaque_calls={"a": sum(audit.result in ("opaque", "exporter") for audit in side.audits)},
    )


def _unsteady(remarks: Sequence[Finding], own: Part) -> Part:
    """A call that varies by more than rounding is a finding, unless its audit has made it one already."""
    regions = {region.a[0]: index for index, region in enumerate(own.regions) if region.result != "ignored"}
    known = {finding.a for finding in own.findings if finding.phase == "forward"}
    chosen = [remark for remark in remarks if remark.a is None or remark.a in regions]
    findings = tuple(
        replace(x, region=regions[x.a]) for x in chosen if x.cause == "kernel" and x.a and x.a not in known
    )
    return Part((), findings, tuple(x for x in chosen if x.cause != "kernel" or x.a in known))


def _two_sided(report: Report, compared: Report) -> Report:
    counts = {name: getattr(report.coverage, name) for name in ("regions", "judged", "not_judged", "ignored")}
    return replace(report, sides=compared.sides, coverage=replace(compared.coverage, **counts))


def _with_reproducers(report: Report, side: Evaluator, folder: Path, progress: Callable[[str], None]) -> Report:
    """The findings at single calls come first, so they keep their numbers."""
    from onnxdiff.reproducers.writing import write_check_reproducers

    at_calls = tuple(x for x in report.findings if x.region is not None and x.region < len(side.capture.calls))
    notes = write_check_reproducers(side, replace(report, findings=at_calls), folder, progress).notes
    if len(at_calls) < len(report.findings):
        message = "Only the audit's findings have reproducers: a reference or a compiled model is no call to repeat."
        notes = (*notes, Finding("unexplained", message))
    return replace(report, notes=notes)
