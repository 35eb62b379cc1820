"""The audits of one forward pass as findings. Each call is a region."""

from collections.abc import Iterator, Sequence

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, Finding, RegionResult, SideSummary
from onnxdiff.core.result import CALLS, Result, doubted, observed
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.assembly import recording_remarks
from onnxdiff.judge.kernels import audit_words
from onnxdiff.judge.nonfinite import nonfinite_notes
from onnxdiff.judge.selection import Selection

_ONLY_NAN = "its input is all NaN, which tests nothing"


def check_forward(side: Evaluator, selection: Selection) -> Result:
    capture = side.capture
    regions = tuple(
        RegionResult((call.place,), (), "ignored")
        if selection.leaves_out_place(call.place)
        else _region(capture, call, side.audits[call.index])
        for call in capture.calls
    )
    findings = (x for x in audit_findings(side.assuming("opaque")) if not selection.leaves_out_place(x.a))
    nonfinite = nonfinite_notes(Graph(capture, capture.outputs.values()), "a", side.framework.title)
    result = Result(regions=regions, notes=tuple(nonfinite)) + observed(CALLS, findings)
    if doubt := _doubt(capture, regions):
        result += doubted(CALLS, Finding("unexplained", doubt))
    return result + Result(notes=recording_remarks(capture, "a").notes)


def summary(side: Evaluator, name: str, selection: Selection | None = None) -> Result:
    chosen = (call for call in side.capture.calls if not (selection and selection.leaves_out_place(call.place)))
    opaque = sum(not side.trusts(call) for call in chosen)
    coverage = Coverage(calls={"a": len(side.capture.calls)}, opaque_calls={"a": opaque})
    return Result(coverage=coverage, sides={"a": SideSummary(name, side.capture.environment)})


def audit_findings(side: Evaluator) -> Iterator[Finding]:
    """One for each place and cause: of a call in a loop, the worst pass."""
    worst: dict[tuple[Place, str], Call] = {}
    for call in side.capture.calls:
        audit = side.audits[call.index]
        if audit.result not in ("clean", "opaque"):
            known = worst.setdefault((call.place, audit.result), call)
            if audit.excess > side.audits[known.index].excess:
                worst[call.place, audit.result] = call
    for call in worst.values():
        audit = side.audits[call.index]
        assert audit.result != "clean" and audit.result != "opaque"
        message, fix = audit_words(side.framework.title, side, call)
        yield Finding(
            audit.result,
            message,
            call.place,
            side="a",
            fix=fix,
            evidence=audit.detail or None,
            kind=f"{call.place.op} {audit.precision or ''}".strip(),
            region=call.index,
        )


def _region(capture: Capture, call: Call, audit: Audit) -> RegionResult:
    if audit.result == "opaque":
        return RegionResult((call.place,), (), "not judged", reason=audit.detail)
    if audit.result != "clean":
        return RegionResult((call.place,), (), audit.result, audit.excess)
    if all(_all_nan(capture, name) for name in call.outputs) and any(_all_nan(capture, x) for x in call.inputs):
        return RegionResult((call.place,), (), "not judged", reason=_ONLY_NAN)
    return RegionResult((call.place,), (), "rounding", audit.excess)


def _all_nan(capture: Capture, name: str) -> bool:
    array = capture.tensors[name]
    return bool(array.size and array.flat[0] != array.flat[0] and (array != array).all())


def _doubt(capture: Capture, regions: Sequence[RegionResult]) -> str | None:
    chosen = [call for call in capture.calls if regions[call.index].result != "ignored"]
    judged = [call for call in chosen if regions[call.index].result != "not judged"]
    if any(region.reason == _ONLY_NAN for region in regions):
        return "NaN hides what the later calls compute."
    if not judged or (len(judged) < len(chosen) and all(map(moves, judged))):
        return "No call that computes anything could be held against the reference."
    return None
