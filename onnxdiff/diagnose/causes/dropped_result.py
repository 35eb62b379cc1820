"""The port computes a result and drops it, as where `masked_fill_` became `masked_fill`."""

from collections.abc import Sequence
from dataclasses import replace

from onnxdiff.core.capture import Call
from onnxdiff.core.edits import KeepResult
from onnxdiff.core.graph import writes_in_place
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.regions import Region, Subgraph
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.match.region_builder import Frontier
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.model_pair import ModelPair

_MOST_TRIED = 4


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    read = {region.a.output, *(value for call in region.a.calls for value in call.inputs)}
    dropped = [call for call in _dropped(models) if not read.isdisjoint(_viewed(models, call.inputs[0]))]
    direct = [call for call in dropped if call.inputs[0] in read][:_MOST_TRIED]
    for calls in [*([call] for call in direct), direct] if direct else ():
        outcome = attempt(context.experiment.compare, _keeping(models, region, calls))
        if outcome and outcome.agrees:
            return _explained(context, calls)
    # No experiment writes through a view, or past a second fault. There B's own write has to show it.
    lone = [call for call in region.b.calls if writes_in_place(call)]
    lone = [call for call in lone if all(label(x.place.op) != label(call.place.op) for x in region.a.calls)]
    lacking = [call for call in dropped if any(label(call.place.op) == label(x.place.op) for x in lone)]
    return _explained(context, lacking[:1]) if lacking else None


def _dropped(models: ModelPair) -> list[Call]:
    graph, capture = models.graphs["a"], models.sides["a"].capture
    seen = {*capture.outputs.values(), *capture.state.values(), *(each.value for each in capture.readouts)}
    seen.update(capture.failure.call.inputs if capture.failure else ())
    return [
        call
        for call in capture.calls
        if call.inputs and len(call.outputs) == 1 and not writes_in_place(call)
        if call.outputs[0] not in seen and not graph.flow.succ[call.outputs[0]]
    ]


def _viewed(models: ModelPair, value: str) -> list[str]:
    """The value, and those that it is a part of."""
    call = models.graphs["a"].producer.get(value)
    return [value, *_viewed(models, call.inputs[0])] if call and label(call.place.op) == "getitem" else [value]


def _keeping(models: ModelPair, region: Region, dropped: Sequence[Call]) -> Region:
    """The region as it would be if each of these calls wrote to its first operand."""
    earlier = Frontier(models.graphs["a"])
    earlier.by_value = {each.a.output: each.index for each in reversed(models.regions[: region.index])}
    more, feeds = earlier.open_calls((None, call.outputs[0]) for call in dropped)
    calls, latest = [], dict[str, str]()
    for _, call in sorted({call.index: call for call in (*more, *region.a.calls)}.items()):
        calls.append(replace(call, inputs=tuple(latest.get(value, value) for value in call.inputs)))
        if any(call is each for each in dropped):
            latest[call.inputs[0]] = call.outputs[0]
    output = latest.get(region.a.output, region.a.output)
    return replace(region, a=Subgraph(output, tuple(calls), {**feeds, **region.a.feeds}))


def _explained(context: RegionContext, calls: Sequence[Call]) -> Explanation:
    models, first = context.models, calls[0]
    port, names = models.name("a"), " and of ".join(short_name(call.place.op) for call in calls)
    other = next((x for x in context.region.b.calls if label(x.place.op) == label(first.place.op)), None)
    message = sentence(f"{port} drops the result of {names}. The call gives a new tensor, which is never used.")
    if other and writes_in_place(other):
        message += " " + sentence(f"{models.name('b')}'s {other.place.op.rpartition('.')[2]} writes in place.")
    fix = f"Assign the result of {names} to its operand."
    edits = tuple(KeepResult(call.place) for call in calls)
    return Explanation(message, first.place, place_of(other) or context.plain.b, fix=fix, kind=message, edits=edits)
