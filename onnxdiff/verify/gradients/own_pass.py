"""Judge the large regions of a large model from one backward pass a side, the models' own, with no replay.

The pass keeps the gradients that enter and leave those regions. A region agrees if all of them do. It is still
replayed where its upstream gradient is too sparse or small to show a fault, and where it shares an operand with
another region, whose share of that gradient could dwarf its own.

A value that rounds to either side of a kink would part all the gradients before it, and hide TF32 there. So in this
pass A is given B's values before each kink. If the gradients differ all the same, the plain pass and the replays judge.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxdiff.core.arrays import blocks
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.recording.trainer import Arrays
from onnxdiff.recording.watched_pass import WatchedPass
from onnxdiff.reference import tolerances
from onnxdiff.reference.sampling import typical_size
from onnxdiff.sides.side import Side
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.gradients.agreement import screened
from onnxdiff.verify.gradients.groups import GradientContext, Group, takes_gradient
from onnxdiff.verify.gradients.repeated_blocks import is_linear, repeat_key
from onnxdiff.verify.gradients.whole_pass import ModelGradients, model_gradients
from onnxdiff.verify.model_pair import ModelPair

LARGE_MODEL = 1 << 25
"""In elements, of all values and weights. A smaller model's replays take a few seconds."""
LARGE_REGION = 1 << 16
"""In elements, of its largest operand. A smaller region's replay is held to a tighter bound."""
_KINKS = {"Abs", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "MaxPool", "Min", "PRelu", "ReduceMax", "Relu"}


@dataclass(frozen=True)
class OwnPass:
    whole: ModelGradients
    regions: frozenset[int] = frozenset()
    """Those whose gradients were kept."""
    values: Mapping[SideName, Arrays] = field(default_factory=dict)
    notes: tuple[Finding, ...] = ()

    def excess(self, group: Group) -> float | None:
        """For a group of one region: its largest error as a multiple of the bound. None if it needs a replay."""
        models, [region], trained = group.context.models, group.regions, self.whole.gradients
        if region.index not in self.regions:
            return None
        ends = [region, *(models.regions[source] for source in group.sources if source in group.live)]
        weights = [pair for key in region.a.program.leaves for pair in group.context.pairs.get(str(key), ())]
        weights = [x for x in weights if all(x[side].piece.parameter in trained[side] for side in SIDES)]
        for side in SIDES:
            compared = {x.subgraph(side).output for x in ends[1:]} | {x[side].piece.parameter for x in weights}
            if compared != _trained_operands(models, region, side):
                return None
            if any(end.subgraph(side).output not in self.values[side] for end in ends):
                return None
        pairs = [(self.values["a"][x.a.output], x.layout.to_a(self.values["b"][x.b.output])) for x in ends]
        pairs += [
            (x.a.piece.read(trained["a"]), x.layout.to_a(x.b.piece.read(trained["b"]))) for x in weights if x.layout
        ]
        linear = all(is_linear(x, models.sides[s].capture.values) for s in SIDES for x in region.subgraph(s).calls)
        if not _shows_faults(pairs[0][1], linear=linear) or not all(typical_size(b) for _, b in pairs):
            return None
        excess = max(screened(a, b, linear=linear) for a, b in pairs)
        return excess if excess <= 1 else None


def own_pass(
    context: GradientContext, forward: Result, sides: Mapping[SideName, Side], upstream: Mapping[SideName, Arrays]
) -> OwnPass:
    models, values = context.models, context.models.sides["b"].capture.values
    large = sum(value.size for value in values.values()) >= LARGE_MODEL
    repeatable = not any(call.random or takes_gradient(call) for side in SIDES for call in models.graphs[side].calls)
    if large and repeatable and not forward.differs and all(each.result == "rounding" for each in forward.regions):
        kinks = [region for region in models.regions if _has_kink(region) and values[region.b.output].requires_grad]
        sources = {
            x for region in kinks for x in region.sources if 0 < (forward.regions[x].drift or 0) <= tolerances.VISIBLE
        }
        own = _watched_pass(context, sides, upstream, [models.regions[source] for source in sources])
        if any(failure.crashed for failure in own.whole.failures.values()):
            return own
        if not (own.whole.failures or own.whole.are_apart):
            return replace(own, notes=tuple(_flip_notes(models, kinks)))
        if not (own.whole.failures or sources):
            return OwnPass(own.whole)
    return OwnPass(model_gradients(models, lambda side: sides[side].gradients(upstream[side])))


def _watched_pass(
    context: GradientContext, sides: Mapping[SideName, Side], upstream: Mapping[SideName, Arrays], given: list[Region]
) -> OwnPass:
    models, values = context.models, dict[SideName, Arrays]()
    regions = _worth_watching(context)
    ends = [models.regions[x] for index in regions for x in (index, *models.regions[index].sources)]

    def run(side: SideName) -> Arrays:
        replaced = {region.a.output: (region.b.output, region.layout) for region in given if side == "a"}
        watched = {region.subgraph(side).output for region in ends}
        job = WatchedPass(upstream[side], watched, replaced, models.sides["b"].capture.tensors)
        parameters, values[side] = sides[side].perform(job, "running the model's backward pass")
        return parameters

    whole = model_gradients(models, run)
    return OwnPass(whole, frozenset() if whole.failures else regions, values)


def _worth_watching(context: GradientContext) -> frozenset[int]:
    """The first of each set of repeats, which answers for the rest."""
    models, first = context.models, dict[Hashable, int]()
    values = models.sides["b"].capture.values
    live = {region.index for region in models.regions if values[region.b.output].requires_grad}
    for region in reversed(models.regions):
        large = any(values[name].size >= LARGE_REGION for call in region.b.calls for name in call.inputs)
        if large and all(_is_closed(models, region, side) for side in SIDES):
            first[repeat_key(Group(context, [region.index], live), live)] = region.index
    return frozenset(index for key, index in first.items() if key is not None)


def _is_closed(models: ModelPair, region: Region, side: SideName) -> bool:
    """Whether all its gradients are float32, and come through its own result alone."""
    graph, own = models.graphs[side], region.subgraph(side)
    inside, values = {call.index for call in own.calls}, graph.capture.values
    names = [x for call in own.calls for x in (*call.inputs, *call.outputs) if values[x].requires_grad]
    return all(values[name].dtype == "float32" for name in names) and all(
        name not in graph.outputs and all(reader.index in inside for reader in graph.consumers[name])
        for name in names
        if name != own.output
    )


def _trained_operands(models: ModelPair, region: Region, side: SideName) -> set[str]:
    calls, values = region.subgraph(side).calls, models.sides[side].capture.values
    made = {name for call in calls for name in call.outputs}
    return {name for call in calls for name in call.inputs if name not in made and values[name].requires_grad}


def _shows_faults(upstream: np.ndarray, *, linear: bool) -> bool:
    """Any kernel may go wrong in one channel or at one border. One that is not linear may do so at one element."""
    telling, axes = np.abs(upstream) > tolerances.FAINT * typical_size(upstream), range(upstream.ndim)
    share = tolerances.TELLING_IF_LINEAR if linear else tolerances.TELLING
    if np.count_nonzero(telling) < share * upstream.size or not (linear or upstream.all()):
        return False
    return all(telling.any(tuple(other for other in axes if other != axis)).all() for axis in axes)


def _has_kink(region: Region) -> bool:
    return any(call.fragment and not _KINKS.isdisjoint(call.fragment.op_types) for call in region.a.calls)


def _flip_notes(models: ModelPair, kinks: list[Region]) -> Iterator[Finding]:
    """People come with the gap between their own two backward passes, which this pass does not show."""
    for region in reversed(kinks):
        a, b = models.recorded(region, "a"), region.layout.to_a(models.recorded(region, "b"))
        if any(((x == 0) != (y == 0)).any() for x, y in blocks(a, b)):
            call_a, call_b = align_calls(models, region).suspects()
            message = (
                "Rounding puts a value on one side of this kink in one model, and on the other side in the other. "
                "That can part the two models' gradients by more than rounding does. On equal values they agree."
            )
            yield Finding("rounding", message, place_of(call_a), place_of(call_b), "backward")
            return
