"""The audits of one forward pass as findings. Each call is a region."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.definitions import sentence
from onnxdiff.judge.kernels import audit_words
from onnxdiff.judge.nonfinite import _origin
from onnxdiff.judge.selection import covers
from onnxdiff.judge.single.part import Part
from onnxdiff.judge.switches import switch
from onnxdiff.reference.bounded import real

_ONLY_NAN = "its input is all NaN, which tests nothing"


def check_forward(side: Evaluator, only: Sequence[str] = ()) -> Part:
    capture = side.capture

    def is_chosen(place: Place | None) -> bool:
        return not only or (place is not None and any(covers(pattern, place) for pattern in only))

    regions = tuple(
        _region(capture, call, side.audits[call.index])
        if is_chosen(call.place)
        else RegionResult((call.place,), (), "ignored")
        for call in capture.calls
    )
    notes = (*_nonfinite_notes(capture), *_doubts(capture, regions), *recording_notes(capture))
    return Part(regions, tuple(x for x in audit_findings(side) if is_chosen(x.a)), notes)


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
        message, fix = _words(side.capture.environment["framework"], call, audit)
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


def recording_notes(capture: Capture) -> Iterator[Finding]:
    for remark in capture.remarks:
        yield Finding("unexplained", remark.message, remark.place, side="a", kind=remark.message)


def _words(framework: str, call: Call, audit: Audit) -> tuple[str, str]:
    name = short_name(call.place.op)
    if audit.result == "exporter":
        return (
            f"The ONNX export of {name} does not compute what the call does.",
            f"Write {name} in calls that export rightly. If the model is never exported, pass --allow exporter.",
        )
    if audit.result == "runtime":
        return (
            f"ONNX Runtime gets {name} wrong here. The call itself agrees with float64.",
            "Try another version of ONNX Runtime. If the model never runs there, pass --allow runtime.",
        )
    message, fix = audit_words(framework.replace("paddle", "Paddle"), call, audit)
    return message, switch(framework, call.place.op, audit.precision) if audit.precision else fix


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


def _doubts(capture: Capture, regions: Sequence[RegionResult]) -> Iterator[Finding]:
    chosen = [call for call in capture.calls if regions[call.index].result != "ignored"]
    judged = [call for call in chosen if regions[call.index].result != "not judged"]
    if any(region.reason == _ONLY_NAN for region in regions):
        yield Finding("unexplained", "NaN hides what the later calls compute.", kind=DOUBT)
    elif not judged or (len(judged) < len(chosen) and all(map(moves, judged))):
        yield Finding("unexplained", "No call that computes anything could be held against the reference.", kind=DOUBT)


def _nonfinite_notes(capture: Capture) -> Iterator[Finding]:
    if found := _origin(Graph(capture, capture.outputs.values())):
        call, value = found
        what = "NaN" if np.isnan(real(capture.tensors[value])).any() else "Inf"
        source = (
            f"{short_name(call.place.op)} first makes" if call else f"the {capture.values[value].kind} {value} holds"
        )
        message = f"{source} the {what} that reaches the output."
        yield Finding("unexplained", message if call else sentence(message), call.place if call else None, side="a")
