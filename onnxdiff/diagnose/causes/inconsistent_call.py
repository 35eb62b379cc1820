"""A call contradicts itself: on a view, with a frozen operand, or in float64."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.audits import WRITE_OUT
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.evaluation.gradient_audit import is_custom, role_of
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.verify.experiment import Failed
from onnxdiff.verify.single.invariants import Inconsistent, is_view


def recognise(context: Context[Inconsistent]) -> Explanation | None:
    witness, call = context.witness, context.witness.call
    owner = call.place.op if is_custom(call) else f"{witness.side.framework.title}'s {short_name(call.place.op)}"
    what, fix = _words(witness)
    kind = f"{call.place.op} {witness.test}"
    return on_one_side(
        "a", call.place, sentence(f"{owner} {what}."), cause="kernel", fix=fix, evidence=_evidence(witness), kind=kind
    )


def _words(witness: Inconsistent) -> tuple[str, str]:
    call, fails = witness.call, isinstance(witness.found, Failed)
    role, write_out = role_of(call, witness.operand), WRITE_OUT.format(short_name(call.place.op))
    report = "." if is_custom(call) else ", and report the bug to the framework."
    match witness.test:
        case "view":
            views = listed([role_of(call, at) for at, each in enumerate(witness.traits) if is_view(each)])
            what = "fails" if fails else "gives another result"
            return f"{what} when its {views} is a view, and not a dense copy", f"Pass it a dense copy{report}"
        case "frozen":
            frozen = listed([role_of(call, at) for at in witness.thawed if at not in witness.trained])
            what = "fails in its backward pass" if fails else f"gives its {role} another gradient"
            return f"{what} when its {frozen} is frozen, and not trained", write_out
        case "operand":
            return f"overwrites its {role}, though it is no in-place call", f"Pass it a copy{report}"
        case "broadcast":
            return "gives another result when it broadcasts its operands", f"Expand them to one shape first{report}"
        case "float64":
            return "gives another result than it does in float64, by more than rounding allows", write_out
        case "others":
            return f"gives another result than {listed(witness.sources)}. On ordinary values they agree", write_out
    return f"crashes the process{' in its backward pass' if witness.trained else ''}, on valid operands", write_out


def _evidence(witness: Inconsistent) -> str:
    found, expected = witness.found, witness.expected
    if isinstance(found, Failed):
        return f"{found.reason.rstrip('.')}."
    assert expected is not None
    if found.shape != expected.shape:
        return f"It gives the shape {list(found.shape)}, where {list(expected.shape)} is expected."
    return deviation(exact(found), expected).describe()
