"""Put a difference of definition into words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxdiff.core.arguments import EXPLANATIONS, SCALARS, aliases
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import listed, sentence
from onnxdiff.judge.blame import AlignedCalls, CallPair, permutes, place_of
from onnxdiff.judge.fixes import Fix, Search, partial_fix, suggested_fixes
from onnxdiff.judge.from_data import branch_remark, is_from_data
from onnxdiff.judge.model_pair import ModelPair, Outcome
from onnxdiff.judge.operands import differing_operands, differing_weights, source_name
from onnxdiff.judge.sources import written_keywords


def definition_finding(
    models: ModelPair,
    region: Region,
    aligned: AlignedCalls,
    outcome: Outcome,
    fix: Fix | None,
    search: Search | None = None,
) -> Finding:
    """Without a `fix`, `search` tells whether the arguments that differ matter at all."""
    calls = dict(zip(SIDES, aligned.suspects(), strict=True))
    partial, tried = partial_fix(search, aligned) if search and not fix else (None, False)
    helping = fix or partial
    call_pair = next((t for t in aligned.differing if not helping or getattr(t, helping.side) is helping.call), None)
    if not fix and (shapes := differing_weights(models, aligned)):
        call_pair, message, advice = shapes
        calls = {"a": call_pair.a, "b": call_pair.b}
    elif call_pair and (fix or (aligned.same_spelling and (partial or not tried))):
        calls = {"a": call_pair.a, "b": call_pair.b}
        message, advice = differing_arguments(models, call_pair, helping), _unverified_advice(models, aligned, partial)
    else:
        message, advice = _differing_calls(models, region, aligned)
        if call_pair and tried and not partial:
            message += " Their arguments differ too, but making those equal does not help." * aligned.same_spelling
        elif call_pair and not aligned.only_moves and (partial or call_pair.a.index == aligned.calls_a[-1].index):
            message += f" In {short_name(call_pair.a.place.op)}, {differing_arguments(models, call_pair, partial)}"
    if fix:
        calls[fix.side] = fix.call
        advice = describe_fix(models, aligned, fix)
        if not call_pair and aligned.same_spelling:
            name, was = short_name(fix.call.place.op), replace(fix, arguments=_recorded(fix))
            message = f"The two sides' {name} give other results, and {models.name(fix.side)}'s {was} accounts for it."
    message, advice = (_as_written(models, calls, text) for text in (message, advice))
    kind = f"{message} {advice}"
    if outcome.deviation is None:
        message += f" The results differ in shape: {list(outcome.shapes[0])} against {list(outcome.shapes[1])}."
    places = {side: place_of(call) for side, call in calls.items()}
    if not any(places.values()):
        places = _readers(models, region)
    return Finding(
        "definition" if any(places.values()) else "unexplained",
        message + ("" if fix and not is_from_data(aligned, fix) else branch_remark(models, aligned)),
        places["a"],
        places["b"],
        fix=advice,
        verified=fix is not None and not is_from_data(aligned, fix),
        evidence=outcome.evidence,
        kind=kind,
        region=region.index,
    )


def wiring_finding(models: ModelPair, region: Region, outcome: Outcome) -> Finding:
    """The calls are right, but one of them is handed another tensor than its counterpart."""
    a, b = (source_name(models, region, side) for side in SIDES)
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


def describe_fix(models: ModelPair, aligned: AlignedCalls, fix: Fix) -> str:
    """What to change in the port. A change to the reference, to a library or to data is only told as evidence."""
    name, owner, port = short_name(fix.call.place.op), models.name(fix.side), models.name("a")
    if is_from_data(aligned, fix):
        return f"Python computes this number from a tensor. Make {port} compute it as {models.name('b')} does."
    if not fix.arguments.keys() <= SCALARS or None in _recorded(fix).values():
        change = f"pass {fix} to {owner}'s {name}"
    else:
        ((argument, value),) = fix.arguments.items()
        change = f"use {value:.8g} for the {fix.call.arguments[argument]:.8g} in {owner}'s {name}"
        if fix.side == "a" and "site-packages" in (fix.call.place.file or ""):
            return (
                f"The difference goes away if you {change}. That line is an installed library's, so change the "
                "setting that it computes the constant from."
            )
    if fix.side == "a":
        return sentence(f"{change}.")
    return (
        f"No argument of {port}'s was found to mend it, so write out in {port} what {owner}'s {name} computes. "
        f"The difference also goes away if you {change}, but that changes the reference."
    )


def _as_written(models: ModelPair, calls: Mapping[SideName, Call | None], text: str) -> str:
    """Paddle takes many of torch's keywords, and refuses its own beside them."""
    for side, call in calls.items():
        if call and models.sides[side].live and models.sides[side].framework.name == "paddle":
            written = written_keywords(call.place)
            for name in call.arguments.keys() - written:
                for alias in written.intersection(aliases(name)):
                    text = re.sub(rf"\b{name}=", f"{alias}=", text)
    return text


def _recorded(fix: Fix) -> Arguments:
    return {name: fix.call.arguments.get(name) for name in fix.arguments}


def call_names(calls: Sequence[Call]) -> str:
    return listed([short_name(call.place.op) for call in calls])


def _unverified_advice(models: ModelPair, aligned: AlignedCalls, partial: Fix | None) -> str:
    if partial and partial.side == "a":
        return f"{describe_fix(models, aligned, partial)} That narrows the difference, and does not remove it."
    fix = next(suggested_fixes(aligned, "a"), None)
    return describe_fix(models, aligned, fix) if fix else f"Make {models.name('a')} compute what the other call does."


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
        return differing_operands(models, region, aligned)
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
        f"Remove {names} from {a}." if side == "a" else f"Call {names} in {a} too.",
    )


def _readers(models: ModelPair, region: Region) -> dict[SideName, Place | None]:
    """The calls that take the region's value. At the output there are none, and the calls that made it stand in."""
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        value = region.subgraph(side).output
        later = (call for index in models.readers[region.index] for call in models.regions[index].subgraph(side).calls)
        places[side] = place_of(next((c for c in later if value in c.inputs), models.graphs[side].producer.get(value)))
    return places
