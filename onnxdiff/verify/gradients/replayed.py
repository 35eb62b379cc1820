"""Judge the gradients of every region.

A difference counts only where a gradient really flows on at least one side: from an output, to an input or a trained
parameter. So `no_grad` around a block on one side equals a `detach` after it on the other. Neighbouring regions that
differ are tried as a whole too, since a straight-through estimator can be spelt in several calls or in one.

A region that differs forward has other gradients anyway. That fault may be waived, so it is still compared which of the
region's sources and parameters get a gradient at all.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Value
from onnxdiff.core.claims import GRADIENTS, Agrees, Claim, Differs, Status, Unknown
from onnxdiff.core.mode import LABEL, LOSS
from onnxdiff.core.operations import label
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.result import Result
from onnxdiff.evaluation.gradient_audit import carries_gradient
from onnxdiff.match.weights import WeightPair
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.agreement import disagreements, weigh
from onnxdiff.verify.gradients.groups import GradientContext, Group, Target, takes_gradient
from onnxdiff.verify.gradients.kinks import gradient_claim
from onnxdiff.verify.gradients.own_pass import OwnPass
from onnxdiff.verify.gradients.repeated_blocks import repeat_key
from onnxdiff.verify.gradients.whole_pass import behind_a_gradient, confirmed_regions
from onnxdiff.verify.gradients.witnesses import GradientsDiffer, LoneParameter, SharedWeight
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.randomness import draws_freely
from onnxdiff.verify.region_claims import RegionClaims

_MOST_HOPS = 3
_MOST_STEPS_BACK = 8
_NOISE = ("rand", "randn", "randlike", "randnlike")  # they take at most a shape from their operand
_Passed = tuple[dict[SideName, list[int]], dict[SideName, bool]]
"""Which of a group's sources each side passes a gradient to, by position, and whether it trains a parameter."""


@dataclass
class _GroupGradients:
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
    one_sided: list[tuple[SideName, Target]] = field(default_factory=list)
    """Where the group differs forward: what gets a gradient on this side alone."""
    failure: Failed | None = None
    """Why that is not known."""


def verify_replayed(
    context: GradientContext, known: RegionClaims, own: OwnPass, progress: Callable[[str], None]
) -> Result:
    models, claims = context.models, list[Claim]()
    confirmed = confirmed_regions(models, own.whole)
    live: dict[SideName, set[int]] = {side: _live_inputs(context) for side in SIDES}
    either = set(live["a"])
    all_gradients, agreed = [], dict[Hashable, _Passed]()
    for indices in _units(context, known):
        progress(f"Judging the gradients: {max(indices) / len(models.regions):.0%}")
        group = Group(context, indices, either)
        key = repeat_key(group, confirmed) if all(map(known.is_sound, indices)) else None
        all_gradients.append(_group_gradients(group, known, live, agreed, key, own))
        either |= {index for index in indices if any(index in live[side] for side in SIDES)}
    reached = {side: _reached(context, all_gradients, side) for side in SIDES}

    def flows(gradients: _GroupGradients, sources: set[int]) -> bool:
        return any(
            not reached[side].isdisjoint(gradients.indices)
            and (not sources or sources & gradients.passes[side] & live[side])
            for side in SIDES
        )

    progress("Trying the gradients that differ again")
    doubtful = [
        p for p in all_gradients if any(flows(p, sources) for sources in p.differing) or (p.lone and flows(p, set()))
    ]
    suspects = {index for gradients in doubtful for index in gradients.indices}
    cleared: set[int] = set()
    for gradients in doubtful:
        if cleared >= gradients.indices:
            continue
        later = _with_later(context, gradients.indices, suspects)
        widenings = dict.fromkeys([later, _with_earlier(context, gradients.indices), _with_earlier(context, later)])
        tried = (each for each in widenings if not gradients.lone and each > gradients.indices)
        if wider := next((each for each in tried if _agrees(Group(context, each, either), known)), None):
            # An earlier region that is a suspect is still looked at alone.
            cleared |= wider & later
            continue
        group = Group(context, gradients.indices, gradients.live)
        status = attempt(_claim, group, [t for t in group.targets if flows(gradients, t.sources)], own.whole.are_apart)
        if isinstance(status, Failed):
            gradients.reason = status.reason
        else:
            claims.append(Claim((GRADIENTS,), status, "backward", max(group.indices)))
    for gradients in all_gradients:
        flowing = [
            target
            for side, target in gradients.one_sided
            if reached[side] & gradients.indices and (target.pair or target.sources & live[side])
        ]
        beside: Status | None = gradients.failure if flows(gradients, set()) else None
        if flowing:
            beside = attempt(_cut_or_frozen, Group(context, gradients.indices, gradients.live), flowing)
        if beside is not None:
            claims.append(Claim((GRADIENTS,), beside, "backward", max(gradients.indices)))
    excess, unjudged = dict[int, float](), dict[int, str]()
    for gradients in all_gradients:
        if gradients.excess is not None and flows(gradients, set()):
            excess |= dict.fromkeys(gradients.indices, gradients.excess)
        if gradients.reason and flows(gradients, set()):
            unjudged |= dict.fromkeys(gradients.indices, f"its gradient: {gradients.reason}")
    claims += _shared_weights(models, known.faults.keys() | known.ignored)
    # The whole models' gradients speak for a region that was not judged only if one of them came through it.
    covered = behind_a_gradient(models, own.whole) if unjudged and excess else set()
    for index, reason in unjudged.items():
        if index not in covered:
            claims.append(Claim((GRADIENTS,), Unknown(reason), "backward", index))
    claims.append(Claim((GRADIENTS,), Agrees("the other regions give equal gradients on equal input"), "backward"))
    return Result(tuple(claims), unjudged=unjudged, errors={"gradient excess": excess})


def _claim(group: Group, targets: Sequence[Target], passes_differ: bool) -> Status:
    if found := disagreements(group, targets):
        return gradient_claim(group, found, passes_differ=passes_differ)
    if lone := _lone_parameters(group):
        return Differs(lone[0])
    return Agrees("only gradients that reach nothing differ")


def _cut_or_frozen(group: Group, targets: Sequence[Target]) -> Status | None:
    """None where the forward fault itself leaves no gradient, as a threshold does in the place of a sigmoid."""
    found = disagreements(group, targets)
    status = gradient_claim(group, found, passes_differ=True) if found else None
    if status and isinstance(witness := status.witness, GradientsDiffer):
        return status if witness.cut or any(map(witness.frozen, SIDES)) else None
    return None


def _lone_parameters(group: Group) -> list[LoneParameter]:
    models, found = group.context.models, []
    for side in SIDES:
        paired, values = {pair[side].piece.parameter for pair in models.weights}, models.sides[side].capture.values
        for call in group.calls(side):
            trained = [x for x in call.inputs if values[x].kind == "parameter" and x in group.arrived[side]]
            found += [LoneParameter(models, group.regions, side, call, name) for name in trained if name not in paired]
    return found


def _shared_weights(models: ModelPair, settled: Container[int]) -> Iterator[Claim]:
    regions = {call.index: region.index for region in models.regions for call in region.a.calls}
    for side in SIDES:
        partners: dict[str, dict[str, WeightPair]] = defaultdict(dict)
        for pair in models.weights:
            own = models.sides[side].capture.values[pair[side].piece.parameter]
            if pair[side].piece.size == own.size and own.requires_grad and not pair[side].piece.in_parts:
                partners[own.name].setdefault(pair[opposite(side)].piece.parameter, pair)
        for pairs in (list(found.values()) for found in partners.values() if len(found) > 1):
            if (region := regions.get(pairs[-1].a.call.index)) not in settled:
                yield Claim((GRADIENTS,), Differs(SharedWeight(models, side, pairs)), "backward", region)


def _live_inputs(context: GradientContext) -> set[int]:
    """A model that differentiates by its input manages that input's gradient itself, and may well detach it first."""
    models, capture = context.models, context.models.sides["b"].capture
    if any(takes_gradient(call) for side in SIDES for call in models.graphs[side].calls):
        return set()
    inputs = {
        v for path, v in capture.inputs.items() if not path.startswith(LABEL) and carries_gradient(capture.tensors[v])
    }
    return {region.index for region in models.regions if region.is_input and region.b.output in inputs}


def _units(context: GradientContext, known: RegionClaims) -> list[frozenset[int]]:
    """Each region alone, but for those that agree only as a group."""
    units = {region.index: frozenset({region.index}) for region in context.models.regions if not region.is_input}
    for group in known.groups:
        joined = frozenset().union(*(units[index] for index in group))
        units |= dict.fromkeys(joined, joined)
    return sorted(set(units.values()), key=max)


def _group_gradients(
    group: Group,
    known: RegionClaims,
    live: dict[SideName, set[int]],
    agreed: dict[Hashable, _Passed],
    key: Hashable | None,
    own: OwnPass,
) -> _GroupGradients:
    models = group.context.models
    gradients = _GroupGradients(frozenset(group.indices), {side: set(group.sources) for side in SIDES}, group.live)
    trains = {
        side: any(value.requires_grad and value.kind != "result" for value in _operands(group, side)) for side in SIDES
    }
    needed = any(trains.values()) or any(source in group.live for source in group.sources)
    if all(label(call.place.op) in _NOISE for side in SIDES for call in group.calls(side)) and group.calls("a"):
        gradients.passes = {side: set() for side in SIDES}
    elif needed and any(map(draws_freely, group.regions)):
        gradients.reason = "it depends on random draws"
    elif needed and key in agreed:
        positions, trains = agreed[key]
        gradients.passes = {side: {group.sources[position] for position in positions[side]} for side in SIDES}
    elif needed and key and (excess := own.excess(group)) is not None:
        gradients.passes, gradients.excess = (
            {side: {x for x in group.sources if x in group.live} for side in SIDES},
            excess,
        )
    elif needed and all(map(known.is_sound, group.indices)):
        failure = attempt(_replay, group, gradients, trains)
        if isinstance(failure, Failed):
            gradients.reason = failure.reason
    elif needed and not known.faults.keys().isdisjoint(group.indices):
        gradients.failure = attempt(_replay_arrivals, group, gradients, trains)
    if key and gradients.excess is not None and not (gradients.differing or gradients.reason or gradients.lone):
        agreed[key] = {side: [*map(group.sources.index, gradients.passes[side])] for side in SIDES}, trains
    for side in SIDES:
        if trains[side] or gradients.passes[side] & live[side]:
            live[side] |= {r.index for r in group.regions if is_float(models.recorded(r, side).dtype)}
    return gradients


def _replay(group: Group, gradients: _GroupGradients, trains: dict[SideName, bool]) -> None:
    """Fills in what both sides' backward pass through the group shows."""
    context = group.context
    _note_arrivals(group, gradients, trains)
    comparable = [t for t in group.targets if context.plain.same_weights or t.pair not in context.unequal]
    if len(comparable) < len(group.targets):
        gradients.reason = "the two sides' weights differ here"
    found, gradients.excess = weigh(group, comparable)
    if not found and not gradients.reason and (strict := _as_recorded(group)):
        found, excess = weigh(strict, strict.targets)
        if found:
            gradients.live, gradients.excess = strict.live, excess
    gradients.differing = [each.target.sources for each in found]
    gradients.lone = bool(_lone_parameters(group))


def _replay_arrivals(group: Group, gradients: _GroupGradients, trains: dict[SideName, bool]) -> None:
    """Fills in only where gradients arrive. What one side does not read at all belongs to the forward fault."""
    _note_arrivals(group, gradients, trains)
    for target in group.targets:
        read = all(group.passes[side].leaves.keys() & target.keys[side] for side in SIDES)
        getting = [side for side in SIDES if group.arrived[side].keys() & target.keys[side]]
        if read and len(getting) == 1:
            gradients.one_sided.append((getting[0], target))


def _note_arrivals(group: Group, gradients: _GroupGradients, trains: dict[SideName, bool]) -> None:
    arrived = group.arrived
    if not any(takes_gradient(call) for side in SIDES for call in group.calls(side)):
        for side in SIDES:
            gradients.passes[side] = {key for key in arrived[side] if isinstance(key, int)}
            trains[side] = any(isinstance(key, str) for key in arrived[side])


def _as_recorded(group: Group) -> Group | None:
    """For a first layer, which in training gives no gradient for its input. A kernel takes another path then."""
    models = group.context.models
    live = {source for source in group.sources if source in group.live}
    flagged = {
        source
        for source in live
        for side in SIDES
        if models.sides[side].capture.values[models.regions[source].subgraph(side).output].requires_grad
    }
    return (
        Group(group.context, group.indices, flagged) if flagged < live and any(t.pair for t in group.targets) else None
    )


def _operands(group: Group, side: SideName) -> list[Value]:
    values = group.context.models.sides[side].capture.values
    return [values[name] for call in group.calls(side) for name in call.inputs]


def _reached(context: GradientContext, all_gradients: list[_GroupGradients], side: SideName) -> set[int]:
    """The regions that a gradient from the outputs arrives at. A model with a loss is trained through that alone."""
    capture = context.models.sides[side].capture
    ends = {capture.outputs[LOSS]} if LOSS in capture.outputs else set(capture.outputs.values())
    reached = {region.index for region in context.models.regions if region.subgraph(side).output in ends}
    for gradients in reversed(all_gradients):
        if not reached.isdisjoint(gradients.indices):
            reached |= gradients.passes[side]
    return reached


def _with_later(context: GradientContext, start: frozenset[int], suspects: set[int]) -> frozenset[int]:
    """These regions, the suspects shortly after them, and what lies between."""
    models, near = context.models, set(start)
    for _ in range(_MOST_HOPS):
        near |= {reader for index in near for reader in models.readers[index]}
    kept = near & suspects
    for index in sorted(near, reverse=True):
        if not kept.isdisjoint(models.readers[index]):
            kept.add(index)
    return frozenset(kept)


def _with_earlier(context: GradientContext, start: frozenset[int]) -> frozenset[int]:
    """These regions, back to values that both sides read. One side's variance reads x, and the other's x - mean."""
    regions, kept = context.models.regions, set(start)
    for _ in range(_MOST_STEPS_BACK):
        a, b = ({source for i in kept for source in regions[i].subgraph(side).feeds.values()} - kept for side in SIDES)
        if not (one_sided := [index for index in a ^ b if not regions[index].is_input]):
            break
        kept.add(max(one_sided))
    return frozenset(kept)


def _agrees(group: Group, known: RegionClaims) -> bool:
    return all(map(known.is_sound, group.indices)) and attempt(disagreements, group) == []
