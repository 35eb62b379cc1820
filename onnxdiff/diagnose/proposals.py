"""Propose edits of the port for a region that differs, from its calls side by side. `--patch` tests them."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from onnxdiff.core.arguments import IRRELEVANT, differences, meanings
from onnxdiff.core.capture import Call
from onnxdiff.core.edits import (
    AddCall,
    AddOperand,
    Edit,
    OtherOperand,
    RemoveCall,
    ReplaceCall,
    SetArguments,
    SwapOperands,
)
from onnxdiff.core.operations import COMMUTATIVE, is_layer, label
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.from_data import is_from_data, takes_data
from onnxdiff.diagnose.operands import lone_weights
from onnxdiff.diagnose.places import readers
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import CallPair, align_calls, place_of
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.replacements import Fix, suggested_fixes

_MOST_LONE_CALLS = 3
_WIDTHS = (("linear", "out_features", -1), ("conv", "out_channels", 1))


def proposed_edits(context: RegionContext) -> tuple[Edit, ...]:
    """The likeliest first. This runs no experiment of its own."""
    if not context.models.sides["a"].live:
        return ()
    # A number can be fitted to stand for another operator, as `* 4` does for `/ 0.25`. The operator is the better edit.
    steps = (_replacements, _arguments, _lone_calls, _of_moves, _of_sources, _other_operands, _swaps)
    return tuple(edit for step in steps for edit in step(context))


def _arguments(context: RegionContext) -> Iterator[Edit]:
    aligned = context.aligned
    # Not every cause searches for a fix, and a run without `--patch` must not pay for one.
    found: Fix | None = vars(context).get("fix")
    fixes = [found] if found and found.side == "a" else []
    for fix in (*fixes, *reversed([*suggested_fixes(aligned, "a")])):
        if not is_from_data(aligned, fix):
            yield _setting(fix.call, fix.arguments)
    for pair in aligned.call_pairs:
        yield from _of_weights(context.models, pair)
        yield from _permutation(context.models, pair)


def _setting(call: Call, new: Mapping[str, Any]) -> SetArguments:
    return SetArguments(call.place, {name: call.arguments.get(name) for name in new}, new)


def _of_weights(models: ModelPair, pair: CallPair) -> Iterator[Edit]:
    """The arguments of a layer that only its weights show."""
    if not is_layer(pair.a.place.op):
        return
    if side := lone_weights(models, pair).get("bias"):
        yield SetArguments(pair.a.place, {"bias": side == "a"}, {"bias": side == "b"})
    if label(pair.a.place.op).startswith("conv") and all("weight" in call.roles for call in pair):
        own, other = ([*models.graphs[s].shape(pair[s].inputs[pair[s].roles.index("weight")])[2:]] for s in SIDES)
        if own != other:
            more = _setting(pair.a, {k: v for each in pair.differences for k, v in each.correction("a").items()})
            yield SetArguments(pair.a.place, {**more.old, "kernel_size": own}, {**more.new, "kernel_size": other})
            yield SetArguments(pair.a.place, {"kernel_size": own}, {"kernel_size": other})
    for kind, name, axis in _WIDTHS:
        if label(pair.a.place.op).startswith(kind):
            width, right = (models.graphs[side].shape(pair[side].outputs[0])[axis] for side in SIDES)
            if width != right:
                yield SetArguments(pair.a.place, {name: width}, {name: right})


def _permutation(models: ModelPair, pair: CallPair) -> Iterator[Edit]:
    """For a call that takes the order of all axes, where the other exchanges two."""
    name = next((name for name in ("perm", "dims") if name in pair.a.arguments), None)
    if name and pair.b.arguments.keys() >= {"dim0", "dim1"}:
        order = list(range(len(models.graphs["b"].shape(pair.b.inputs[0]))))
        first, second = pair.b.arguments["dim0"], pair.b.arguments["dim1"]
        order[first], order[second] = order[second], order[first]
        yield _setting(pair.a, {name: order})


def _replacements(context: RegionContext) -> Iterator[Edit]:
    for pair in context.aligned.call_pairs:
        # A division by a number may be exported as a product, and then pairs with one.
        if {label(call.place.op) for call in pair} == {"mul", "div"}:
            yield ReplaceCall(pair.a.place, pair.b.place.op, _stated(pair.b))
    own, other = (context.aligned.unmatched(side) for side in SIDES)
    if len(own) + len(other) <= _MOST_LONE_CALLS and not any(map(takes_data, other)):
        yield from (ReplaceCall(call.place, each.place.op, _stated(each)) for call in own for each in other)


def _lone_calls(context: RegionContext) -> Iterator[Edit]:
    own, other = (context.aligned.unmatched(side) for side in SIDES)
    if len(own) + len(other) <= _MOST_LONE_CALLS:
        yield from (RemoveCall(call.place) for call in own)
    if other and not takes_data(other[-1]):
        yield from _missing(context, other[-1])


def _missing(context: RegionContext, call: Call) -> Iterator[Edit]:
    """Where the port could make a call that it lacks: behind the one before it, or ahead of the one after it."""
    makers = [_maker(context, call, value) for value in call.inputs]
    sites = [(maker, False) for maker in makers if maker]
    if reader := _reader(context, call):
        # The edit reads best on the line on which the reference has it.
        is_near = not sites or reader.b.place.line == call.place.line
        sites.insert(0 if is_near else len(sites), (reader.a, True))
    for site, before in sites:
        if len(call.inputs) == 1:
            yield AddCall(site.place, call.place.op, _stated(call), before)
            continue
        for maker in makers:
            if maker is not site:
                yield AddOperand(site.place, call.place.op, place_of(maker), before)


def _maker(context: RegionContext, call: Call, value: str) -> Call | None:
    """The port's call that makes what this call of the reference reads."""
    models = context.models
    if (source := context.region.b.feeds.get((call.index, value))) is not None:
        return models.graphs["a"].producer.get(models.regions[source].a.output)
    return next((pair.a for pair in context.aligned.call_pairs if value in pair.b.outputs), None)


def _reader(context: RegionContext, call: Call) -> CallPair | None:
    models = context.models
    later = (align_calls(models, models.regions[index]) for index in models.readers[context.region.index])
    pairs = (pair for aligned in (context.aligned, *later) for pair in aligned.call_pairs)
    return next((pair for pair in pairs if set(pair.b.inputs) & set(call.outputs)), None)


def _other_operands(context: RegionContext) -> Iterator[Edit]:
    models, region = context.models, context.region
    if not models.has_other_sources(region) and not context.aligned.unmatched("b"):
        return
    wanted = [
        models.regions[index].a.output for index in sorted({*region.b.feeds.values()} - {*region.a.feeds.values()})
    ]
    makers = [place_of(models.graphs["a"].producer.get(value)) for value in wanted] or [None]
    places = [place_of(call) for call in region.a.calls[::-1]] or [readers(models, region)["a"]]
    yield from (OtherOperand(place, maker) for place in places for maker in makers if place)


def _of_moves(context: RegionContext) -> Iterator[Edit]:
    """Beside calls that compute, those that only move elements are not aligned. One may still be a second fault."""
    graph, aligned = context.models.graphs["a"], {(s, x.index) for s in SIDES for x in context.aligned.calls(s)}
    own, other = ([x for x in context.region.subgraph(s).calls if (s, x.index) not in aligned] for s in SIDES)
    for a, b in product(own, other):
        if a.inputs and label(a.place.op) == label(b.place.op):
            for each in differences(a, b, len(graph.shape(a.inputs[0]))):
                if each.meaning.endswith("axis") and (new := each.correction("a")):
                    yield _setting(a, new)


def _of_sources(context: RegionContext) -> Iterator[Edit]:
    """Values that differ only in their layout pair as equal, so a wrong axis shows only where they are used."""
    for source in context.region.sources:
        aligned = align_calls(context.models, context.models.regions[source])
        for pair in aligned.differing:
            for each in pair.differences:
                if each.meaning in ("perm", "axis") and (new := each.correction("a")):
                    yield _setting(pair.a, new)


def _swaps(context: RegionContext) -> Iterator[Edit]:
    for pair in context.aligned.call_pairs:
        call = pair.a
        if len(call.inputs) > 1 and not is_layer(call.place.op) and label(call.place.op) not in COMMUTATIVE:
            yield SwapOperands(call.place)


def _stated(call: Call) -> dict[str, Any]:
    return {name: each.value for name, each in meanings(call).items() if each.spelling and name not in IRRELEVANT}
