"""Judge the gradients of every region.

A difference counts only where a gradient really flows on at least one side: from an output, to an input or a trained
parameter. So `no_grad` around a block on one side equals a `detach` after it on the other. Neighbouring regions that
differ are tried as a whole too, since a straight-through estimator can be spelt in several calls or in one.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field

from onnxdiff.capture.records import Value
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import SIDES
from onnxdiff.judge.forward import Rulings
from onnxdiff.judge.randomness import draws_freely
from onnxdiff.reference.bounded import is_float
from onnxdiff.report.model import SideName
from onnxdiff.sides.mode import LABEL, LOSS
from onnxdiff.training.agreement import disagreements, weigh
from onnxdiff.training.causes import Causes
from onnxdiff.training.groups import Group, Workshop
from onnxdiff.training.outcome import PhaseResult
from onnxdiff.training.second_order import takes_gradient
from onnxdiff.training.trial import carries_gradient
from onnxdiff.vocabulary.operations import label

_MOST_HOPS = 3
_MOST_STEPS_BACK = 8
_NOISE = ("rand", "randn", "randlike", "randnlike")  # they take at most a shape from their operand


@dataclass
class _Passage:
    """What is kept of one group's gradients."""

    indices: frozenset[int]
    passes: dict[SideName, set[int]]
    """The earlier regions that a side passes a gradient back to."""
    live: Container[int]
    differing: list[set[int]] = field(default_factory=list)
    """For each gradient that differs, its sources. A parameter's has none."""
    reason: str | None = None
    """Why it was not judged."""
    excess: float | None = None
    lone: bool = False
    """It trains a parameter that has no partner."""


def judge_backward(shop: Workshop, rulings: Rulings, progress: Callable[[str], None]) -> PhaseResult:
    bench, causes, result = shop.bench, Causes(shop), PhaseResult()
    live: dict[SideName, set[int]] = {side: _live_inputs(shop) for side in SIDES}
    either = set(live["a"])
    passages = []
    for indices in _units(shop, rulings):
        progress(f"Judging the gradients: {max(indices) / len(bench.regions):.0%}")
        group = Group(shop, indices, either)
        passages.append(_passage(group, rulings, causes, live))
        either |= {index for index in indices if any(index in live[side] for side in SIDES)}
    reached = {side: _reached(shop, passages, side) for side in SIDES}

    def flows(passage: _Passage, sources: set[int]) -> bool:
        return any(
            not reached[side].isdisjoint(passage.indices)
            and (not sources or sources & passage.passes[side] & live[side])
            for side in SIDES
        )

    progress("Looking for causes in the gradients")
    doubtful = [
        p for p in passages if any(flows(p, sources) for sources in p.differing) or (p.lone and flows(p, set()))
    ]
    suspects = {index for passage in doubtful for index in passage.indices}
    cleared: set[int] = set()
    for passage in doubtful:
        if cleared >= passage.indices:
            continue
        later = _with_later(shop, passage.indices, suspects)
        widenings = dict.fromkeys([later, _with_earlier(shop, passage.indices), _with_earlier(shop, later)])
        tried = (each for each in widenings if not passage.lone and each > passage.indices)
        if wider := next((each for each in tried if _agrees(Group(shop, each, either), rulings)), None):
            # An earlier region that is a suspect is still looked at alone.
            cleared |= wider & later
            continue
        group = Group(shop, passage.indices, passage.live)
        try:
            causes.explain(group, [t for t in group.targets if flows(passage, t.sources)], result)
        except NotEvaluable as error:
            passage.reason = str(error)
    for passage in passages:
        if passage.excess is not None and flows(passage, set()):
            result.excess |= dict.fromkeys(passage.indices, passage.excess)
        if passage.reason and flows(passage, set()):
            result.unjudged |= dict.fromkeys(passage.indices, f"its gradient: {passage.reason}")
    result.findings += causes.ties(rulings.faults.keys() | rulings.ignored)
    return result


def _live_inputs(shop: Workshop) -> set[int]:
    """A model that differentiates by its input manages that input's gradient itself, and may well detach it first."""
    bench, capture = shop.bench, shop.bench.sides["b"].capture
    if any(takes_gradient(call) for side in SIDES for call in bench.graphs[side].calls):
        return set()
    inputs = {
        v for path, v in capture.inputs.items() if not path.startswith(LABEL) and carries_gradient(capture.tensors[v])
    }
    return {region.index for region in bench.regions if region.is_input and region.b.output in inputs}


def _units(shop: Workshop, rulings: Rulings) -> list[frozenset[int]]:
    """Each region alone, but for those that agree only as a group."""
    units = {region.index: frozenset({region.index}) for region in shop.bench.regions if not region.is_input}
    for group in rulings.merged:
        joined = frozenset().union(*(units[index] for index in group))
        units |= dict.fromkeys(joined, joined)
    return sorted(set(units.values()), key=max)


def _passage(group: Group, rulings: Rulings, causes: Causes, live: dict[SideName, set[int]]) -> _Passage:
    bench = group.shop.bench
    passage = _Passage(frozenset(group.indices), {side: set(group.sources) for side in SIDES}, group.live)
    trains = {
        side: any(value.requires_grad and value.kind != "result" for value in _operands(group, side)) for side in SIDES
    }
    needed = any(trains.values()) or any(source in group.live for source in group.sources)
    if all(label(call.place.op) in _NOISE for side in SIDES for call in group.calls(side)) and group.calls("a"):
        passage.passes = {side: set() for side in SIDES}
    elif needed and any(map(draws_freely, group.regions)):
        passage.reason = "it depends on random draws"
    elif needed and _is_sound(group.indices, rulings):
        try:
            arrived = group.arrived
            if not any(takes_gradient(call) for side in SIDES for call in group.calls(side)):
                passage.passes = {side: {key for key in arrived[side] if isinstance(key, int)} for side in SIDES}
                trains = {side: any(isinstance(key, str) for key in arrived[side]) for side in SIDES}
            comparable = [t for t in group.targets if group.shop.setup.borrow or t.pair not in group.shop.unequal]
            if len(comparable) < len(group.targets):
                passage.reason = "the two sides' weights differ here"
            found, passage.excess = weigh(group, comparable)
            if not found and not passage.reason and (strict := _as_recorded(group)):
                found, excess = weigh(strict, strict.targets)
                if found:
                    passage.live, passage.excess = strict.live, excess
            passage.differing = [each.target.sources for each in found]
            passage.lone = bool(causes.lone_parameters(group))
        except NotEvaluable as error:
            passage.reason = str(error)
    for side in SIDES:
        if trains[side] or passage.passes[side] & live[side]:
            live[side] |= {r.index for r in group.regions if is_float(bench.recorded(r, side).dtype)}
    return passage


def _as_recorded(group: Group) -> Group | None:
    """For a first layer, which in training gives no gradient for its input. A kernel takes another path then."""
    bench = group.shop.bench
    live = {source for source in group.sources if source in group.live}
    flagged = {
        source
        for source in live
        for side in SIDES
        if bench.sides[side].capture.values[bench.regions[source].cone(side).output].requires_grad
    }
    return Group(group.shop, group.indices, flagged) if flagged < live and any(t.pair for t in group.targets) else None


def _operands(group: Group, side: SideName) -> list[Value]:
    values = group.shop.bench.sides[side].capture.values
    return [values[name] for call in group.calls(side) for name in call.inputs]


def _is_sound(indices: Collection[int], rulings: Rulings) -> bool:
    """A region that is a finding already, or that the forward pass left out, is not looked at again."""
    return all(i in rulings.agreeing and i not in rulings.faults and i not in rulings.unjudged for i in indices)


def _reached(shop: Workshop, passages: list[_Passage], side: SideName) -> set[int]:
    """The regions that a gradient from the outputs arrives at. A model with a loss is trained through that alone."""
    capture = shop.bench.sides[side].capture
    ends = {capture.outputs[LOSS]} if LOSS in capture.outputs else set(capture.outputs.values())
    reached = {region.index for region in shop.bench.regions if region.cone(side).output in ends}
    for passage in reversed(passages):
        if not reached.isdisjoint(passage.indices):
            reached |= passage.passes[side]
    return reached


def _with_later(shop: Workshop, start: frozenset[int], suspects: set[int]) -> frozenset[int]:
    """These regions, the suspects shortly after them, and what lies between."""
    bench, near = shop.bench, set(start)
    for _ in range(_MOST_HOPS):
        near |= {reader for index in near for reader in bench.readers[index]}
    kept = near & suspects
    for index in sorted(near, reverse=True):
        if not kept.isdisjoint(bench.readers[index]):
            kept.add(index)
    return frozenset(kept)


def _with_earlier(shop: Workshop, start: frozenset[int]) -> frozenset[int]:
    """These regions, back to values that both sides read. One side's variance reads x, and the other's x - mean."""
    regions, kept = shop.bench.regions, set(start)
    for _ in range(_MOST_STEPS_BACK):
        a, b = ({source for i in kept for source in regions[i].cone(side).feeds.values()} - kept for side in SIDES)
        if not (one_sided := [index for index in a ^ b if not regions[index].is_input]):
            break
        kept.add(max(one_sided))
    return frozenset(kept)


def _agrees(group: Group, rulings: Rulings) -> bool:
    try:
        return _is_sound(group.indices, rulings) and not disagreements(group)
    except NotEvaluable:
        return False
