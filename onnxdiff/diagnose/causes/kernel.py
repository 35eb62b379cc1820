"""Both sides define the same thing, and one side's kernel does not compute it."""

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName, opposite
from onnxdiff.diagnose.audits import audit_words, wrong_kernel_words
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.kernels import off_calls
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import KernelOff


def recognise(context: Context[KernelOff]) -> Explanation | None:
    witness = context.witness
    return describe_kernel(witness.models, witness.region, witness.side, witness.call)


def describe_kernel(models: ModelPair, region: Region, side: SideName, call: Call) -> Explanation:
    audit = models.sides[side].audits[call.index]
    aligned = align_calls(models, region)
    counterpart = next((t[opposite(side)] for t in aligned.call_pairs if t[side] is call), None)
    other = counterpart or next(iter(reversed(aligned.calls(opposite(side)))), None)
    places = {side: call.place, opposite(side): place_of(other)}
    if audit.result == "exporter":  # The other side has borne the export out.
        message, fix = wrong_kernel_words(models.name(side), short_name(call.place.op))
    else:
        message, fix = audit_words(models.name(side), models.sides[side], call)
    both = len({found for found, _ in off_calls(models, region)}) > 1
    return Explanation(
        f"Both sides define the same thing. {message}" + (" The other side is off too, by less." if both else ""),
        places["a"],
        places["b"],
        cause="precision" if audit.result == "precision" else "kernel",
        side=side,
        fix=fix,
        evidence=audit.detail or None,
        kind=f"{side} {call.place.op} {audit.precision}",
    )
