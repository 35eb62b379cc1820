"""The pipeline of `explain`: record, audit, search."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxdiff.commands.options import Finished, Request
from onnxdiff.core.claims import Observable
from onnxdiff.core.mode import output_name
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result, claimed, observed
from onnxdiff.diagnose.details import source_lines
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.explaining.findings import findings_of, notes_of, regions_of
from onnxdiff.explaining.network import Network
from onnxdiff.explaining.observed import ObservedOutputs, pair_observed
from onnxdiff.explaining.residuals import Residuals
from onnxdiff.explaining.search import find_explanation
from onnxdiff.sides.auditing import audited
from onnxdiff.sides.side import Side
from onnxdiff.verify.outputs import recording_remarks
from onnxdiff.verify.single.forward import audit_claims, summary


def run(sides: Mapping[SideName, Side], request: Request) -> Finished:
    side, progress = sides["a"], request.progress
    progress("Running and exporting the model")
    capture = side.capture()
    observation = pair_observed(capture, request.observed)
    progress("Auditing every call against ONNX Runtime")
    evaluator = audited(side, capture)
    progress("Measuring what rounding can do to the output")
    try:
        network = Network(evaluator, [capture.outputs[path] for path in observation.arrays])
        residuals = Residuals(network, list(observation.arrays.values()))
        explanation = find_explanation(residuals, progress)
    except NotEvaluable as error:
        raise OnnxdiffError(
            f"The model cannot be run again with other roundings: {error}.\n"
            "Run `onnxdiff check` on the machine that gave the output, which needs no such run."
        ) from error
    notes = (*notes_of(residuals, explanation), *_left_out(evaluator, observation), *_local_notes(evaluator))
    doubt = "no emulation comes closer than chance would" if explanation.result == "unconfirmed" else None
    result = Result(notes=notes, regions=regions_of(residuals, explanation)) + summary(evaluator, request.names[0])
    findings = findings_of(residuals, explanation, evaluator.framework)
    result += observed(Observable("output", "the observed output"), findings, doubt)
    return Finished(replace(result, details={"sources": source_lines(result, {"a": evaluator})}))


def _left_out(side: Evaluator, observation: ObservedOutputs) -> Iterator[Finding]:
    if missing := [output_name(path) for path in side.capture.outputs if path not in observation.arrays]:
        yield Finding("unexplained", f"Nothing was observed for {', '.join(missing)}, which is left out.")
    if observation.spare:
        yield Finding("unexplained", f"The model has no output for the observed {', '.join(observation.spare)}.")


def _local_notes(side: Evaluator) -> Iterator[Finding]:
    """What goes wrong on this machine may well have gone wrong in the observed run."""
    audits = claimed(*audit_claims(side))
    for finding in audits.diagnosed(diagnose(audits)).findings:
        if finding.cause in ("kernel", "precision"):
            yield replace(finding, message=f"In the run on this machine: {finding.message}", region=None)
    for call in side.capture.calls:
        if call.random:
            message = "This call draws random numbers, and the observed run may have drawn others."
            yield Finding("unexplained", message, call.place, side="a")
    yield from recording_remarks(side.capture, "a").notes
