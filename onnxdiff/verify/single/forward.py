"""The audits of one forward pass as claims. Each call is a region."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.claims import CALLS, Agrees, Claim, Differs, Witness
from onnxdiff.core.graph import moves
from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, RegionResult, SideSummary
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.verify.experiment import Failed
from onnxdiff.verify.outputs import recording_remarks
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.single.invariants import Inconsistent

_ONLY_NAN = "its input is all NaN, which tests nothing"


@dataclass(frozen=True, eq=False)
class AuditFails(Witness):
    side: Evaluator
    call: Call

    @property
    def audit(self) -> Audit:
        return self.side.audits[self.call.index]

    @property
    def fault(self) -> str:
        return f"computes in {self.audit.precision}" if self.audit.precision else "other results"

    @property
    def size(self) -> float | None:
        return self.audit.excess if self.audit.excess > 1 else None


def check_forward(side: Evaluator, selection: Selection, broken: Sequence[Inconsistent] | Failed = ()) -> Result:
    """A call that is `broken` contradicts itself, so its export is not to blame for a failed audit."""
    if isinstance(broken, Failed):
        return check_forward(side, selection) + unknown(CALLS, broken.reason)
    capture = side.capture
    regions = tuple(
        RegionResult((call.place,), (), "ignored")
        if selection.leaves_out_place(call.place)
        else _region(capture, call, side.audits[call.index])
        for call in capture.calls
    )
    claims = [x for x in audit_claims(side.assuming("opaque")) if regions[x.region or 0].result != "ignored"]
    own = {each.call.index: Claim((CALLS,), Differs(each), region=each.call.index) for each in broken}
    claims = [*(claim for claim in claims if claim.region not in own), *own.values()]
    result = Result(tuple(claims), notes=recording_remarks(capture, "a").notes, regions=regions)
    if doubt := _doubt(capture, regions):
        return result + unknown(CALLS, doubt)
    return result + claimed(Claim((CALLS,), Agrees("the other calls agree with their ONNX forms")))


def summary(side: Evaluator, name: str, selection: Selection | None = None) -> Result:
    chosen = (call for call in side.capture.calls if not (selection and selection.leaves_out_place(call.place)))
    opaque = sum(not side.trusts(call) for call in chosen)
    coverage = Coverage(calls={"a": len(side.capture.calls)}, opaque_calls={"a": opaque})
    return Result(coverage=coverage, sides={"a": SideSummary(name, side.capture.environment)})


def audit_claims(side: Evaluator) -> list[Claim]:
    """One for each call that failed its audit. Of a call in a loop the worst pass comes first, and so is shown."""
    places: dict[Place, list[AuditFails]] = defaultdict(list)
    for call in side.capture.calls:
        if side.audits[call.index].result not in ("clean", "opaque"):
            places[call.place].append(AuditFails(side, call))
    ranked = (sorted(passes, key=lambda each: -each.audit.excess) for passes in places.values())
    return [Claim((CALLS,), Differs(each), region=each.call.index) for passes in ranked for each in passes]


def _region(capture: Capture, call: Call, audit: Audit) -> RegionResult:
    if audit.result == "opaque":
        return RegionResult((call.place,), (), "not judged", reason=audit.detail)
    if audit.result != "clean":
        return RegionResult((call.place,), (), "rounding", audit.excess)  # The report puts the cause in its place.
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
