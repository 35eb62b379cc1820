"""What the audits mean once there is a second side to ask."""

from collections.abc import Iterator
from dataclasses import replace

from onnxdiff.audit.result import Audit
from onnxdiff.capture.records import Call
from onnxdiff.errors import NotEvaluable
from onnxdiff.explaining.switches import FORMAT_NAMES, switch
from onnxdiff.judge.bench import SIDES, Bench, Setup, opposite
from onnxdiff.judge.blame import Lineup, line_up, place_of
from onnxdiff.judge.definitions import sentence
from onnxdiff.match.likeness import real
from onnxdiff.match.regions import Region
from onnxdiff.reference.bounded import gap
from onnxdiff.report.model import Finding, SideName
from onnxdiff.vocabulary.operations import short_name

_SHARED = 100  # how much closer two results of one faulty kernel are to each other than to the truth


def off_calls(bench: Bench, region: Region) -> list[tuple[SideName, Call]]:
    """The calls whose fragments are right and whose native results are not, the worst first."""
    found = [
        (side, call)
        for side in SIDES
        for call in region.cone(side).calls
        if bench.sides[side].audits[call.index].result in ("kernel", "precision")
    ]
    return sorted(found, key=lambda entry: -bench.sides[entry[0]].audits[entry[1].index].excess)


def shows_natively(bench: Bench, region: Region, side: SideName, setup: Setup) -> bool:
    """Whether the two frameworks differ on the data that one of them went wrong on. If not, ONNX is the odd one out."""
    try:
        return not bench.compare(region, replace(setup, values="native", data=side)).agrees
    except NotEvaluable:
        return not _recorded_alike(bench, region, side, setup)


def _recorded_alike(bench: Bench, region: Region, side: SideName, setup: Setup) -> bool:
    """With no side to replay, the recorded results still show a fault that both sides share."""
    try:
        if bench.recorded(region, "a").shape != region.layout.shape:
            return False
        expected = bench.result(region, side, replace(setup, data=side)).value
    except NotEvaluable:
        return False
    own, other = (real(bench.recorded(region, each)) for each in (side, opposite(side)))
    other = region.layout.to_a(other) if side == "a" else region.layout.to_b(other, own.shape)
    return bool(gap(own, other).max(initial=0) * _SHARED < gap(own, expected).max(initial=0))


def kernel_finding(bench: Bench, region: Region, side: SideName, call: Call) -> Finding:
    audit = bench.sides[side].audits[call.index]
    lineup = line_up(bench, region)
    twin = next((getattr(t, opposite(side)) for t in lineup.twins if getattr(t, side) is call), None)
    other = twin or next(iter(reversed(lineup.calls(opposite(side)))), None)
    places = {side: call.place, opposite(side): place_of(other)}
    message, fix = audit_words(bench.name(side), call, audit)
    both = len({found for found, _ in off_calls(bench, region)}) > 1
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


def audit_words(owner: str, call: Call, audit: Audit) -> tuple[str, str]:
    name = short_name(call.place.op)
    if audit.precision:
        fix = switch(call.place.op.partition(".")[0], call.place.op, audit.precision)
        return sentence(f"{owner} ran {name} in {FORMAT_NAMES[audit.precision]}."), fix
    return (
        sentence(f"{owner}'s {name} kernel gives a wrong result on this data, by more than rounding allows."),
        f"Write {name} out in simpler calls or run it in float64, and report the bug to the framework.",
    )


def always_wrong_kernel(bench: Bench, region: Region, lineup: Lineup, setup: Setup) -> tuple[SideName, Call] | None:
    """A kernel that is wrong on all data looks like a wrong export, until the other side agrees with that export."""
    if len(lineup.twins) != 1 or not lineup.same_spelling or lineup.differing:
        return None
    for side in SIDES:
        call, audited = getattr(lineup.twins[0], side), bench.sides[side]
        if audited.audits[call.index].result != "exporter":
            continue
        try:
            own = bench.result(region, side, replace(setup, trusted=frozenset({(side, call.index)})))
            other = bench.result(region, opposite(side), replace(setup, values="native"))
        except NotEvaluable:
            continue
        if bench.outcome(region, *((own, other) if side == "a" else (other, own))).agrees:
            return side, call
    return None


def export_notes(bench: Bench, faulty: set[tuple[SideName, int]]) -> Iterator[Finding]:
    for side in SIDES:
        for call in bench.graphs[side].calls:
            audit = bench.sides[side].audits[call.index]
            name = short_name(call.place.op)
            if audit.result in ("clean", "opaque") or (side, call.index) in faulty:
                continue
            if audit.result == "runtime":
                message = f"ONNX Runtime gets {name} wrong here. The call itself agrees with float64."
            elif audit.result == "exporter":
                how = "it was replayed natively" if bench.sides[side].replay else "only a live model can judge it"
                message = f"The ONNX export of {name} does not compute what the call does, so {how}."
            else:
                message = f"{name} is off its ONNX form on this data, but the other side computes the same."
            yield Finding(
                audit.result,
                message,
                side=side,
                evidence=audit.detail or None,
                kind=f"{side} {call.place.op}",
                a=call.place if side == "a" else None,
                b=call.place if side == "b" else None,
            )
