"""Put a difference of definition into words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from onnxdiff.core.arguments import EXPLANATIONS, SCALARS, aliases
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.files import library_folder
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.expressions import rewriting
from onnxdiff.diagnose.fixes import as_keywords, partial_fix
from onnxdiff.diagnose.from_data import branch_remark, is_from_data
from onnxdiff.diagnose.operands import differing_operands, differing_weights, lone_weights
from onnxdiff.diagnose.places import first_apart, readers
from onnxdiff.diagnose.sources import written_keywords
from onnxdiff.verify.alignment import AlignedCalls, CallPair, place_of
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence
from onnxdiff.verify.replacements import Fix, Search, suggested_fixes


def describe(
    models: ModelPair,
    region: Region,
    aligned: AlignedCalls,
    divergence: Divergence,
    fix: Fix | None,
    search: Search | None = None,
    doubt: str | None = None,
) -> Explanation:
    """Without a `fix`, `search` tells whether the arguments that differ matter at all. `doubt` is about the fix."""
    calls = dict(zip(SIDES, aligned.suspects(), strict=True))
    partial, tried = partial_fix(search, aligned) if search and not fix else (None, False)
    helping = fix or partial
    call_pair = next((t for t in aligned.differing if not helping or t[helping.side] is helping.call), None)
    shapes = None if fix else differing_weights(models, aligned)
    if shapes:
        call_pair, message, advice = shapes
        calls = {"a": call_pair.a, "b": call_pair.b}
    elif call_pair and (fix or (aligned.same_spelling and (partial or not tried))):
        calls = {"a": call_pair.a, "b": call_pair.b}
        message, advice = differing_arguments(models, call_pair, helping), _unverified_advice(models, aligned, partial)
    else:
        message, advice = _differing_calls(models, region, aligned)
        if not aligned.only_moves and (first := first_apart(models, region, aligned)):
            calls = {"a": first.a, "b": first.b}
        if call_pair and tried and not partial:
            if aligned.same_spelling:
                message += " Their arguments differ too, but making those equal does not help."
        elif call_pair and not aligned.only_moves and (partial or call_pair.a.index == aligned.calls_a[-1].index):
            message += f" In {short_name(call_pair.a.place.op)}, {differing_arguments(models, call_pair, partial)}"
        for pair in () if fix else aligned.call_pairs:
            for role, side in lone_weights(models, pair).items():
                message += f" And only {models.name(side)}'s {short_name(pair[side].place.op)} has a {role}."
    from_data = fix is not None and is_from_data(aligned, fix)
    if fix and not from_data and _only_neutralises(aligned, fix):
        calls["b"], fix = fix.call, None
    if fix:
        calls[fix.side] = fix.call
        advice = describe_fix(models, aligned, fix) + (f" {doubt}" if doubt and not from_data else "")
        if not call_pair and aligned.same_spelling:
            name, was = short_name(fix.call.place.op), as_keywords(_recorded(fix))
            message = f"The two sides' {name} give other results, and {models.name(fix.side)}'s {was} accounts for it."
    message, advice = (_as_written(models, calls, text) for text in (message, advice))
    kind = f"{message} {advice}"
    # One call with other arguments is said best by those arguments.
    plain = aligned.same_spelling and aligned.differing and len(aligned.call_pairs) == 1
    in_port = fix is not None and fix.side == "a"
    if not (in_port or from_data or shapes or plain) and (rewritten := rewriting(models, region, aligned)):
        lone = [call for side in SIDES for call in aligned.unmatched(side) if not aligned.only_moves]
        advice, kind = rewritten, f"{kind} {[_scalars(call) for call in lone]}"
    if not divergence.same_shape:
        message += f" The results differ in shape: {list(divergence.shapes[0])} against {list(divergence.shapes[1])}."
    places = {side: place_of(call) for side, call in calls.items()}
    if not any(places.values()):
        places = readers(models, region)
    return Explanation(
        message + ("" if fix and not from_data else branch_remark(models, aligned)),
        places["a"],
        places["b"],
        cause="definition" if any(places.values()) else "unexplained",
        fix=advice,
        verified=in_port and not from_data and not doubt,
        kind=kind,
    )


def differing_arguments(models: ModelPair, call_pair: CallPair, fix: Fix | None = None) -> str:
    shown = [d for d in call_pair.differences if fix and d.correction(fix.side).keys() & fix.arguments.keys()]
    shown = shown or list(call_pair.differences)
    a, b = (", ".join(str(difference[side]) for difference in shown) for side in SIDES)
    explanations = "".join(f" {EXPLANATIONS[d.meaning]}" for d in shown if d.meaning in EXPLANATIONS)
    return sentence(f"{models.name('a')} has {a} where {models.name('b')} has {b}.{explanations}")


def describe_fix(models: ModelPair, aligned: AlignedCalls, fix: Fix) -> str:
    """What to change in the port. A change to a library or to data is only told as evidence."""
    name, owner, port = short_name(fix.call.place.op), models.name(fix.side), models.name("a")
    if is_from_data(aligned, fix):
        return f"Python computes this number from a tensor. Make {port} compute it as {models.name('b')} does."
    if fix.side == "b":
        return f"No argument of {port}'s was found to fix it, so write out in {port} what {owner}'s {name} computes."
    if not fix.arguments.keys() <= SCALARS or None in _recorded(fix).values():
        change = f"pass {as_keywords(fix.arguments)} to {owner}'s {name}"
    else:
        ((argument, value),) = fix.arguments.items()
        change = f"use {value:.8g} for the {fix.call.arguments[argument]:.8g} in {owner}'s {name}"
        if library_folder(fix.call.place.file or ""):
            return (
                f"The difference goes away if you {change}. That line is an installed library's, so change the "
                "setting that it computes the constant from."
            )
    return sentence(f"{change}.")


def _as_written(models: ModelPair, calls: Mapping[SideName, Call | None], text: str) -> str:
    """The text with the keywords that the user's line has."""
    for side, call in calls.items():
        if call and models.sides[side].live and models.sides[side].framework.takes_aliases:
            written = written_keywords(call.place)
            for name in call.arguments.keys() - written:
                for alias in written.intersection(aliases(name)):
                    text = re.sub(rf"\b{name}=", f"{alias}=", text)
    return text


def _only_neutralises(aligned: AlignedCalls, fix: Fix) -> bool:
    """Whether it only turns off a call that the port lacks, as a factor of 1 does. The port needs that call."""
    lacking = any(call is fix.call for call in aligned.unmatched("b")) and not aligned.unmatched("a")
    return lacking and all(type(value) is float for value in fix.arguments.values())


def _scalars(call: Call) -> list[float]:
    return [value for value in call.arguments.values() if isinstance(value, float)]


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
