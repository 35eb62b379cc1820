"""Put a difference of definition into words."""

from collections import Counter
from collections.abc import Sequence

from onnxdiff.core.arguments import EXPLANATIONS
from onnxdiff.core.capture import Call
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import Place, short_location
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.text import listed, sentence
from onnxdiff.judge.blame import AlignedCalls, CallPair, permutes, place_of
from onnxdiff.judge.fixes import Fix, suggested_fixes
from onnxdiff.judge.model_pair import ModelPair, Outcome


def definition_finding(
    models: ModelPair, region: Region, aligned: AlignedCalls, outcome: Outcome, fix: Fix | None
) -> Finding:
    calls = dict(zip(SIDES, aligned.suspects(), strict=True))
    call_pair = next((t for t in aligned.differing if fix is None or getattr(t, fix.side) is fix.call), None)
    if call_pair and (fix or aligned.same_spelling):
        calls = {"a": call_pair.a, "b": call_pair.b}
        message, advice = differing_arguments(models, call_pair, fix), _unverified_advice(models, aligned)
    else:
        message, advice = _differing_calls(models, region, aligned)
        if call_pair and not aligned.only_moves and call_pair.a.index == aligned.calls_a[-1].index:
            message += f" In {short_name(call_pair.a.place.op)}, {differing_arguments(models, call_pair)}"
    if fix:
        calls[fix.side] = fix.call
        advice = describe_fix(models, fix)
    kind = f"{message} {advice}"
    if outcome.deviation is None:
        message += f" The results differ in shape: {list(outcome.shapes[0])} against {list(outcome.shapes[1])}."
    places = {side: place_of(call) for side, call in calls.items()}
    if not any(places.values()):
        places = _readers(models, region)
    return Finding(
        "definition" if any(places.values()) else "unexplained",
        message + _branch_remark(models, aligned),
        places["a"],
        places["b"],
        fix=advice,
        verified=fix is not None,
        evidence=outcome.evidence,
        kind=kind,
        region=region.index,
    )


def wiring_finding(models: ModelPair, region: Region, outcome: Outcome) -> Finding:
    """The calls are right, but one of them is handed another tensor than its counterpart."""
    a, b = (_source_name(models, region, side) for side in SIDES)
    verb = "returns" if region.output is not None else "passes on"
    where = f" as {output_name(region.output)}" if region.output else ""
    places = _readers(models, region)
    return Finding(
        "definition",
        sentence(f"{models.name('a')} {verb} {a}{where}, where {models.name('b')} {verb} {b}."),
        places["a"],
        places["b"],
        fix="Check which tensor is used here.",
        evidence=outcome.evidence,
        region=region.index,
    )


def has_other_sources(models: ModelPair, region: Region) -> bool:
    a, b = ({models.regions[index].b.output for index in region.subgraph(side).feeds.values()} for side in SIDES)
    return a != b


def layout_finding(models: ModelPair, region: Region, origin: Region, outcome: Outcome) -> Finding:
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        calls = [
            *filter(permutes, origin.subgraph(side).calls),
            *region.subgraph(side).calls,
            *origin.subgraph(side).calls,
        ]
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


def differing_arguments(models: ModelPair, call_pair: CallPair, fix: Fix | None = None) -> str:
    shown = [d for d in call_pair.differences if fix and d.correction(fix.side).keys() & fix.arguments.keys()]
    shown = shown or list(call_pair.differences)
    a, b = (", ".join(str(getattr(difference, side)) for difference in shown) for side in SIDES)
    explanations = "".join(f" {EXPLANATIONS[d.meaning]}" for d in shown if d.meaning in EXPLANATIONS)
    return sentence(f"{models.name('a')} has {a} where {models.name('b')} has {b}.{explanations}")


def describe_fix(models: ModelPair, fix: Fix) -> str:
    name = short_name(fix.call.place.op)
    if fix.arguments.keys() <= {"other", "y"}:
        ((argument, value),) = fix.arguments.items()
        return f"Use {value:.8g} for the {fix.call.arguments[argument]:.8g} in {models.name(fix.side)}'s {name}."
    return f"Pass {fix} to {models.name(fix.side)}'s {name}."


def call_names(calls: Sequence[Call]) -> str:
    return listed([short_name(call.place.op) for call in calls])


def _unverified_advice(models: ModelPair, aligned: AlignedCalls) -> str:
    fix = next(suggested_fixes(aligned), None)
    return describe_fix(models, fix) if fix else "Give both calls the same arguments."


def _differing_calls(models: ModelPair, region: Region, aligned: AlignedCalls) -> tuple[str, str]:
    a, b = models.name("a"), models.name("b")
    only = {side: aligned.unmatched(side) for side in SIDES}
    if not (aligned.calls_a or aligned.calls_b):
        return "The two sides use tensors that differ, and no call of theirs accounts for it.", "Check these tensors."
    if aligned.only_moves and all(map(aligned.calls, SIDES)):
        return (
            sentence(
                f"{a}'s {call_names(aligned.calls_a)} and {b}'s {call_names(aligned.calls_b)} "
                "arrange the values differently."
            ),
            "Compare the shapes, the order of the axes and the indices of these calls.",
        )
    if aligned.same_spelling:
        return _differing_operands(models, region, aligned)
    if Counter(label(c.place.op) for c in aligned.calls_a) == Counter(label(c.place.op) for c in aligned.calls_b):
        return (
            f"The order differs: {a} runs {call_names(aligned.calls_a)}, and {b} runs {call_names(aligned.calls_b)}.",
            f"Run them in {b}'s order.",
        )
    if all(only.values()):
        return (
            sentence(
                f"{a} calls {call_names(only['a'])} where {b} calls {call_names(only['b'])}, "
                "which computes something else."
            ),
            f"Make {a} compute what {b}'s {call_names(only['b'])} does.",
        )
    side: SideName = "a" if only["a"] else "b"
    names = call_names(only[side])
    return (
        f"Only {models.name(side)} calls {names} here.",
        f"Remove {names} from {a}, or call it in {b} too." if side == "a" else f"Call {names} in {a} too.",
    )


def _differing_operands(models: ModelPair, region: Region, aligned: AlignedCalls) -> tuple[str, str]:
    call_pair = aligned.call_pairs[-1]
    name = short_name(call_pair.a.place.op)
    weights = {
        side: {
            role.strip("_").removeprefix("running_"): models.graphs[side].shape(value)
            for role, value in zip(call.roles, call.inputs, strict=True)
            if value in models.graphs[side].parameter_views
        }
        for side, call in zip(SIDES, (call_pair.a, call_pair.b), strict=True)
    }
    for side in SIDES:
        # An operator's operand can be a buffer on one side and a plain tensor on the other.
        extra = weights[side].keys() - weights[opposite(side)].keys()
        extra = extra if len(call_pair.a.inputs) != len(call_pair.b.inputs) else set()
        if extra and len(weights[side]) > len(weights[opposite(side)]):
            lacking = " and ".join(sorted(extra))
            return f"Only {models.name(side)}'s {name} has a {lacking}.", f"Give both layers a {lacking}, or neither."
    for pair in models.weights:
        if pair.a.call is call_pair.a and pair.layout is None:
            shapes = f"{list(pair.a.piece.shape)} against {list(pair.b.piece.shape)}"
            return f"The layers' weights differ in shape: {shapes}.", "Give both layers the same sizes."
    if call_pair.a.fragment is None and call_pair.b.fragment is None:
        return f"The two sides' {name} give other results on the same input.", "Compare the two implementations."
    if has_other_sources(models, region):
        return f"Both sides call {name}, but on different values.", "Check which tensors are passed to it."
    return (
        f"Both sides call {name} and get other results on the same input.",
        "Check the order of its operands, any constant among them, and both frameworks' definitions of it.",
    )


def _source_name(models: ModelPair, region: Region, side: SideName) -> str:
    graph, subgraph = models.graphs[side], region.subgraph(side)
    value = next((value for _, value in subgraph.feeds), subgraph.output)
    if call := graph.producer.get(value):
        return f"the result of {short_name(call.place.op)} at {short_location(call.place)}"
    return f"the {graph.capture.values[value].kind} {value.removeprefix('input:')}"


def _readers(models: ModelPair, region: Region) -> dict[SideName, Place | None]:
    """The calls that take the region's value. At the output there are none, and the calls that made it stand in."""
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        value = region.subgraph(side).output
        later = (call for index in models.readers[region.index] for call in models.regions[index].subgraph(side).calls)
        places[side] = place_of(next((c for c in later if value in c.inputs), models.graphs[side].producer.get(value)))
    return places


def _branch_remark(models: ModelPair, aligned: AlignedCalls) -> str:
    """Other calls, right after Python looked at a tensor, are most likely another branch."""
    if aligned.same_spelling and not aligned.differing:
        return ""
    seen = []
    for side in SIDES:
        capture, calls = models.sides[side].capture, aligned.calls(side)
        for readout in capture.readouts:
            if calls and readout.place.op != "numpy" and calls[0].index - 2 <= readout.before_call <= calls[-1].index:
                value = capture.tensors[readout.value]
                shown = f"{value.item():.6g}" if value.size == 1 and value.dtype.kind == "f" else value.tolist()
                seen.append(f"{models.name(side)} read {shown} at {short_location(readout.place)}")
                break
    if not seen:
        return ""
    if aligned.same_spelling:
        return f" An argument may come from the data, or from another branch: {', and '.join(seen)}."
    return f" This follows a Python branch on data, so the sides took different branches: {', and '.join(seen)}."
