"""Turn failed audits into findings and notes, with the other side as a second opinion."""

from collections.abc import Iterator
from dataclasses import replace

from onnxdiff.core.arrays import gap, real
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, finding_at, opposite
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.blame import AlignedCalls, align_calls, place_of
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.formats import FORMAT_NAMES


def off_calls(models: ModelPair, region: Region) -> list[tuple[SideName, Call]]:
    """The calls whose fragments are right and whose native results are not, the worst first."""
    found = [
        (side, call)
        for side in SIDES
        for call in region.subgraph(side).calls
        if models.sides[side].audits[call.index].result in ("kernel", "precision")
    ]
    return sorted(found, key=lambda entry: -models.sides[entry[0]].audits[entry[1].index].excess)


def shows_natively(models: ModelPair, region: Region, side: SideName, setup: Setup) -> bool:
    """Whether the two frameworks differ on the data that one of them went wrong on. If not, ONNX is the odd one out."""
    try:
        return not models.compare(region, replace(setup, values="native", data=side)).agrees
    except NotEvaluable:
        return not _recorded_alike(models, region, side, setup)


def _recorded_alike(models: ModelPair, region: Region, side: SideName, setup: Setup) -> bool:
    """With no side to replay, the recorded results still show a fault that both sides share."""
    try:
        if models.recorded(region, "a").shape != region.layout.shape:
            return False
        expected = models.result(region, side, replace(setup, data=side)).value
    except NotEvaluable:
        return False
    own, other = (real(models.recorded(region, each)) for each in (side, opposite(side)))
    other = region.layout.to_a(other) if side == "a" else region.layout.to_b(other, own.shape)
    return bool(gap(own, other).max(initial=0) * tolerances.SHARED_FAULT < gap(own, expected).max(initial=0))


def kernel_finding(models: ModelPair, region: Region, side: SideName, call: Call) -> Finding:
    audit = models.sides[side].audits[call.index]
    aligned = align_calls(models, region)
    counterpart = next((getattr(t, opposite(side)) for t in aligned.call_pairs if getattr(t, side) is call), None)
    other = counterpart or next(iter(reversed(aligned.calls(opposite(side)))), None)
    places = {side: call.place, opposite(side): place_of(other)}
    if audit.result == "exporter":  # The other side has borne the export out.
        message, fix = _wrong_kernel(models.name(side), short_name(call.place.op))
    else:
        message, fix = audit_words(models.name(side), models.sides[side], call)
    both = len({found for found, _ in off_calls(models, region)}) > 1
    return Finding(
        "precision" if audit.result == "precision" else "kernel",
        f"Both sides define the same thing. {message}" + (" The other side is off too, by less." if both else ""),
        places["a"],
        places["b"],
        side=side,
        fix=fix,
        evidence=audit.detail or None,
        kind=f"{side} {call.place.op} {audit.precision}",
        region=region.index,
    )


def audit_words(owner: str, side: Evaluator, call: Call) -> tuple[str, str]:
    """The message and the fix for a call that failed its audit."""
    name, audit = short_name(call.place.op), side.audits[call.index]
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
    if audit.precision:
        fix = side.framework.full_precision(call.place.op, audit.precision)
        return sentence(f"{owner} ran {name} in {FORMAT_NAMES[audit.precision]}."), fix
    return _wrong_kernel(owner, name)


def _wrong_kernel(owner: str, name: str) -> tuple[str, str]:
    return (
        sentence(f"{owner}'s {name} kernel gives a wrong result on this data, by more than rounding allows."),
        f"Write {name} out in simpler calls or run it in float64, and report the bug to the framework.",
    )


def always_wrong_kernel(
    models: ModelPair, region: Region, aligned: AlignedCalls, setup: Setup
) -> tuple[SideName, Call] | None:
    """A kernel that is wrong on all data looks like a wrong export, until the other side agrees with that export."""
    if len(aligned.call_pairs) != 1 or not aligned.same_spelling or aligned.differing:
        return None
    for side in SIDES:
        call, evaluator = getattr(aligned.call_pairs[0], side), models.sides[side]
        if evaluator.audits[call.index].result != "exporter":
            continue
        try:
            own = models.result(region, side, replace(setup, trusted=frozenset({(side, call.index)})))
            other = models.result(region, opposite(side), replace(setup, values="native"))
        except NotEvaluable:
            continue
        if models.outcome(region, *((own, other) if side == "a" else (other, own))).agrees:
            return side, call
    return None


def export_notes(models: ModelPair, faulty: set[tuple[SideName, int]]) -> Iterator[Finding]:
    for side in SIDES:
        computing = [call for call in models.graphs[side].calls if models.graphs[side].computes(call)]
        if len(computing) > 1 and not any(call.fragment for call in computing):
            message = (
                f"None of {models.name(side)}'s calls has an ONNX form (the first: {computing[0].opaque_reason}), so "
                "they have no third opinion, and a wrong kernel cannot be told from another definition."
            )
            yield Finding("exporter", message, side=side, fix="Check that its exporter is installed and works.")
        audits = models.sides[side].assuming("opaque").audits
        for call in models.graphs[side].calls:
            audit = audits[call.index]
            name = short_name(call.place.op)
            if audit.result in ("clean", "opaque") or (side, call.index) in faulty:
                continue
            message = audit_words(models.name(side), models.sides[side], call)[0]
            if audit.result == "exporter":
                how = "it was replayed natively" if models.sides[side].replay else "only a live model can judge it"
                message = f"{message[:-1]}, so {how}."
            elif audit.result != "runtime":
                message = f"{name} is off its ONNX form on this data, but the other side computes the same."
            kind = f"{side} {call.place.op}"
            yield finding_at(side, call.place, audit.result, message, evidence=audit.detail or None, kind=kind)
