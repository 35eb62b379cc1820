"""Put a difference of definition into words."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from onnxdiff.capture.records import Call, Place
from onnxdiff.judge.bench import SIDES, Bench, Outcome, opposite
from onnxdiff.judge.blame import Lineup, Twins, permutes, place_of
from onnxdiff.judge.fixes import Fix, suggested_fixes
from onnxdiff.match.outputs import output_name
from onnxdiff.match.regions import Region
from onnxdiff.report.model import Finding, SideName
from onnxdiff.vocabulary.arguments import EXPLANATIONS
from onnxdiff.vocabulary.operations import label, short_name

_MOST_NAMES = 6


def definition_finding(bench: Bench, region: Region, lineup: Lineup, outcome: Outcome, fix: Fix | None) -> Finding:
    calls = dict(zip(SIDES, lineup.suspects(), strict=True))
    twins = next((t for t in lineup.differing if fix is None or getattr(t, fix.side) is fix.call), None)
    if twins and (fix or lineup.same_spelling):
        calls = {"a": twins.a, "b": twins.b}
        message, advice = differing_arguments(bench, twins, fix), _unverified_advice(bench, lineup)
    else:
        message, advice = _differing_calls(bench, region, lineup)
        if twins and not lineup.only_moves and twins.a.index == lineup.calls_a[-1].index:
            message += f" In {short_name(twins.a.place.op)}, {differing_arguments(bench, twins)}"
    if fix:
        calls[fix.side] = fix.call
        advice = describe_fix(bench, fix)
    kind = f"{message} {advice}"
    if outcome.deviation is None:
        message += f" The results differ in shape: {list(outcome.shapes[0])} against {list(outcome.shapes[1])}."
    places = {side: place_of(call) for side, call in calls.items()}
    if not any(places.values()):
        places = _readers(bench, region)
    return Finding(
        "definition" if any(places.values()) else "unexplained",
        message + _branch_remark(bench, lineup),
        places["a"],
        places["b"],
        fix=advice,
        verified=fix is not None,
        evidence=outcome.evidence,
        kind=kind,
        region=region.index,
    )


def wiring_finding(bench: Bench, region: Region, outcome: Outcome) -> Finding:
    """The calls are right, but one of them is handed another tensor than its twin."""
    a, b = (_source_name(bench, region, side) for side in SIDES)
    verb = "returns" if region.output is not None else "passes on"
    places = _readers(bench, region)
    return Finding(
        "definition",
        sentence(f"{bench.name('a')} {verb} {a}, where {bench.name('b')} {verb} {b}."),
        places["a"],
        places["b"],
        fix="Check which tensor is used here.",
        evidence=outcome.evidence,
        region=region.index,
    )


def has_other_sources(bench: Bench, region: Region) -> bool:
    a, b = ({bench.regions[index].b.output for index in region.cone(side).feeds.values()} for side in SIDES)
    return a != b


def layout_finding(bench: Bench, region: Region, origin: Region, outcome: Outcome) -> Finding:
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        calls = [*filter(permutes, origin.cone(side).calls), *region.cone(side).calls, *origin.cone(side).calls]
        places[side] = calls[0].place if calls else None
    reached = output_name(region.output) if region.output is not None else "a call that depends on their order"
    return Finding(
        "definition",
        f"From here on the two sides hold the same values in another order, and nothing undoes that before {reached}.",
        places["a"],
        places["b"],
        fix="Reorder the axes alike on both sides, or transpose back before the values are flattened or mixed.",
        evidence=outcome.evidence,
        region=region.index,
    )


def differing_arguments(bench: Bench, twins: Twins, fix: Fix | None = None) -> str:
    shown = [d for d in twins.differences if fix and d.correction(fix.side).keys() & fix.arguments.keys()]
    shown = shown or list(twins.differences)
    a, b = (", ".join(str(getattr(difference, side)) for difference in shown) for side in SIDES)
    explanations = "".join(f" {EXPLANATIONS[d.meaning]}" for d in shown if d.meaning in EXPLANATIONS)
    return sentence(f"{bench.name('a')} has {a} where {bench.name('b')} has {b}.{explanations}")


def describe_fix(bench: Bench, fix: Fix) -> str:
    name = short_name(fix.call.place.op)
    if fix.arguments.keys() <= {"other", "y"}:
        ((argument, value),) = fix.arguments.items()
        return f"Use {value:.8g} for the {fix.call.arguments[argument]:.8g} in {bench.name(fix.side)}'s {name}."
    return f"Pass {fix} to {bench.name(fix.side)}'s {name}."


def sentence(text: str) -> str:
    """Start with a capital, unless the first word is `torch`, which is a name."""
    return text if text.startswith("torch") else text[0].upper() + text[1:]


def listed(calls: Sequence[Call]) -> str:
    names = [short_name(call.place.op) for call in calls]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def location(place: Place) -> str:
    return f"{Path(place.file).name}:{place.line}" if place.file and place.line else place.module or "the model"


def _unverified_advice(bench: Bench, lineup: Lineup) -> str:
    fix = next(suggested_fixes(lineup), None)
    return describe_fix(bench, fix) if fix else "Give both calls the same arguments."


def _differing_calls(bench: Bench, region: Region, lineup: Lineup) -> tuple[str, str]:
    a, b = bench.name("a"), bench.name("b")
    only = {side: lineup.unmatched(side) for side in SIDES}
    if not (lineup.calls_a or lineup.calls_b):
        return "The two sides use tensors that differ, and no call of theirs accounts for it.", "Check these tensors."
    if lineup.only_moves and all(map(lineup.calls, SIDES)):
        return (
            sentence(
                f"{a}'s {listed(lineup.calls_a)} and {b}'s {listed(lineup.calls_b)} arrange the values differently."
            ),
            "Compare the shapes, the order of the axes and the indices of these calls.",
        )
    if lineup.same_spelling:
        return _differing_operands(bench, region, lineup)
    if Counter(label(c.place.op) for c in lineup.calls_a) == Counter(label(c.place.op) for c in lineup.calls_b):
        return (
            f"The order differs: {a} runs {listed(lineup.calls_a)}, and {b} runs {listed(lineup.calls_b)}.",
            f"Run them in {b}'s order.",
        )
    if all(only.values()):
        return (
            sentence(
                f"{a} calls {listed(only['a'])} where {b} calls {listed(only['b'])}, which computes something else."
            ),
            f"Make {a} compute what {b}'s {listed(only['b'])} does.",
        )
    side: SideName = "a" if only["a"] else "b"
    names = listed(only[side])
    return (
        f"Only {bench.name(side)} calls {names} here.",
        f"Remove {names} from {a}, or call it in {b} too." if side == "a" else f"Call {names} in {a} too.",
    )


def _differing_operands(bench: Bench, region: Region, lineup: Lineup) -> tuple[str, str]:
    twins = lineup.twins[-1]
    name = short_name(twins.a.place.op)
    weights = {
        side: {
            role.strip("_").removeprefix("running_"): bench.graphs[side].shape(value)
            for role, value in zip(call.roles, call.inputs, strict=True)
            if value in bench.graphs[side].parameter_views
        }
        for side, call in zip(SIDES, (twins.a, twins.b), strict=True)
    }
    for side in SIDES:
        # An operator's operand can be a buffer on one side and a plain tensor on the other.
        extra = weights[side].keys() - weights[opposite(side)].keys()
        extra = extra if len(twins.a.inputs) != len(twins.b.inputs) else set()
        if extra and len(weights[side]) > len(weights[opposite(side)]):
            lacking = " and ".join(sorted(extra))
            return f"Only {bench.name(side)}'s {name} has a {lacking}.", f"Give both layers a {lacking}, or neither."
    for pair in bench.weights:
        if pair.a.call is twins.a and pair.layout is None:
            shapes = f"{list(pair.a.piece.shape)} against {list(pair.b.piece.shape)}"
            return f"The layers' weights differ in shape: {shapes}.", "Give both layers the same sizes."
    if twins.a.fragment is None and twins.b.fragment is None:
        return f"The two sides' {name} give other results on the same input.", "Compare the two implementations."
    if has_other_sources(bench, region):
        return f"Both sides call {name}, but on different values.", "Check which tensors are passed to it."
    return (
        f"Both sides call {name} and get other results on the same input.",
        "Check the order of its operands, any constant among them, and both frameworks' definitions of it.",
    )


def _source_name(bench: Bench, region: Region, side: SideName) -> str:
    graph, cone = bench.graphs[side], region.cone(side)
    value = next((value for _, value in cone.feeds), cone.output)
    if call := graph.producer.get(value):
        return f"the result of {short_name(call.place.op)} at {location(call.place)}"
    return f"the {graph.capture.values[value].kind} {value.removeprefix('input:')}"


def _readers(bench: Bench, region: Region) -> dict[SideName, Place | None]:
    """The calls that take the region's value. At the output there are none, and the calls that made it stand in."""
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        value = region.cone(side).output
        later = (call for index in bench.readers[region.index] for call in bench.regions[index].cone(side).calls)
        places[side] = place_of(next((c for c in later if value in c.inputs), bench.graphs[side].producer.get(value)))
    return places


def _branch_remark(bench: Bench, lineup: Lineup) -> str:
    """Other calls, right after Python looked at a tensor, are most likely another branch."""
    if lineup.same_spelling and not lineup.differing:
        return ""
    seen = []
    for side in SIDES:
        capture, calls = bench.sides[side].capture, lineup.calls(side)
        for readout in capture.readouts:
            if calls and calls[0].index - 2 <= readout.before_call <= calls[-1].index:
                value = capture.tensors[readout.value]
                shown = f"{value.item():.6g}" if value.size == 1 and value.dtype.kind == "f" else value.tolist()
                seen.append(f"{bench.name(side)} read {shown} at {location(readout.place)}")
                break
    if not seen:
        return ""
    if lineup.same_spelling:
        return f" An argument may come from the data, or from another branch: {', and '.join(seen)}."
    return f" This follows a Python branch on data, so the sides took different branches: {', and '.join(seen)}."
