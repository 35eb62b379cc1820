"""Look inside attention, fused or written out, and name the step that differs: heads, mask, scale or softmax.

A fused call is opened through its ONNX nodes. This only words a difference that was measured on the whole region.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from onnxdiff.core.arrays import real, rms
from onnxdiff.core.capture import Call
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.attention import Attention, find_attentions
from onnxdiff.reference import tolerances
from onnxdiff.reference.runtime import run_fragment
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair

_HIDDEN = 1e3  # a score this far below its row's largest is masked
_Words = tuple[str, str, dict[SideName, Call]]
"""The message, the fix, and the call to blame on each side."""


@dataclass(frozen=True)
class _Inside:
    """What one side's attention gets and makes on the way."""

    calls: Attention
    queries: np.ndarray
    keys: np.ndarray
    scores: np.ndarray
    """Scaled and masked, as the softmax gets them."""
    weights: np.ndarray
    values: np.ndarray

    @property
    def kept(self) -> np.ndarray:
        return self.scores > np.maximum(self.scores.max(-1, keepdims=True), -_HIDDEN) - _HIDDEN


def recognise(context: RegionContext) -> Explanation | None:
    found = None if context.fix else inside(context)
    return found and for_export(context.models, context.aligned, None, found)


@np.errstate(all="ignore")
def inside(context: RegionContext) -> Explanation | None:
    models, region, experiment = context.models, context.region, context.experiment
    found = {side: find_attentions(models.graphs[side], region.subgraph(side).calls) for side in SIDES}
    words = None
    if all(len(each) == 1 for each in found.values()):
        words = _compare(models, region, *(_open(experiment, region, side, found[side][0]) for side in SIDES))
    elif context.witness.divergence.same_shape and not any(models.computing(region, side) for side in SIDES):
        a, b = (real(experiment.result(region, side).value) for side in SIDES)
        words = _repeats(models, region, a, region.layout.to_a(b), {})
    if words is None:
        return None
    message, fix, calls = words
    places = calls["a"].place, calls["b"].place
    return Explanation(sentence(message), *places, fix=fix, kind=fix)


def _open(experiment: Experiment, region: Region, side: SideName, calls: Attention) -> _Inside:
    program = region.subgraph(side).program

    def node_operands(call: Call, operator: str, which: int) -> list[np.ndarray]:
        model = onnx.load_from_string(call.fragment.data) if call.fragment else onnx.ModelProto()
        nodes = [node for node in model.graph.node if node.op_type == operator]
        each = next((each for each in program.instructions if each.call is call), None)
        if not nodes or each is None:
            raise NotEvaluable("the call cannot be opened")
        before = Program(program.instructions[: program.instructions.index(each)], each.operands)
        operands = before.run(experiment.models.sides[side].plain, experiment.reader(region, side))
        del model.graph.output[:]
        for position, name in enumerate(nodes[which].input):
            model.graph.node.append(onnx.helper.make_node("Identity", [name], [f"opened {position}"]))
            model.graph.output.add(name=f"opened {position}")
        return [*map(real, run_fragment(Fragment(model.SerializeToString()), operands))]

    (queries, keys), (scores,) = node_operands(calls.product, "MatMul", 0), node_operands(calls.softmax, "Softmax", 0)
    return _Inside(calls, queries, keys, scores, *node_operands(calls.mixing, "MatMul", -1))


def _compare(models: ModelPair, region: Region, a: _Inside, b: _Inside) -> _Words | None:
    if a.scores.size != b.scores.size or a.scores.shape[-2:] != b.scores.shape[-2:]:
        return None
    sides, names = dict(zip(SIDES, (a, b), strict=True)), [*map(models.name, SIDES)]
    for x, y in ((a.keys, b.keys), (a.values, b.values), (a.queries, b.queries)):
        if x.size == y.size and not _is_close(x.ravel() / rms(x), y.ravel() / rms(y)):
            shape, products = max(x.shape, y.shape, key=len), {side: sides[side].calls.product for side in SIDES}
            return _repeats(models, region, x.reshape(shape) / rms(x), y.reshape(shape) / rms(y), products)
    kept_a, kept_b = (each.kept.reshape(-1, each.scores.shape[-1]) for each in (a, b))
    if (apart := (kept_a != kept_b) & kept_a.any(-1, keepdims=True) & kept_b.any(-1, keepdims=True)).any():
        row, key = np.argwhere(apart)[0]
        sees, hides = names if kept_a[row, key] else names[::-1]
        message = (
            f"The attention masks differ in {apart.mean():.0%} of the positions: query {row % a.scores.shape[-2]} "
            f"sees key {key} in {sees}, and not in {hides}."
        )
        masking = {s: next((x for x in x.calls.between[::-1] if _masks(x)), x.calls.softmax) for s, x in sides.items()}
        return message, "Mask the same positions: check the padding, the causal triangle and any window.", masking
    kept = kept_a & kept_b
    own, other = (_centred(each.scores, kept) for each in (a, b))
    if not _is_close(own, other):
        return _scores(models, sides, own - other, kept)
    sums = [np.allclose(each.weights.sum(-1).ravel()[kept.any(-1)], 1, atol=tolerances.VISIBLE) for each in (a, b)]
    if sums[0] == sums[1]:
        return None
    message = f"In {names[sums.index(False)]}, the attention weights of a query do not add up to 1 over the keys."
    return message, "Take the softmax over the last axis.", {side: sides[side].calls.softmax for side in SIDES}


def _scores(models: ModelPair, sides: dict[SideName, _Inside], gap: np.ndarray, kept: np.ndarray) -> _Words | None:
    """The scores differ, on equal queries and keys and under one mask."""
    known: SideName = "a" if sides["a"].calls.fused else "b"
    product = _centred(sides[known].queries @ sides[known].keys, kept)
    slope, own = (float(x @ product / (product @ product)) for x in (gap, _centred(sides[known].scores, kept)))
    if _is_close(gap, slope * product):
        ratio = 1 + slope / own if known == "b" else own / (own - slope)
        message = (
            f"Before the softmax, {models.name('a')}'s attention scores are {ratio:.4g} times {models.name('b')}'s."
        )
        scaling = {side: (*each.calls.scales, each.calls.product)[0] for side, each in sides.items()}
        return message, "Scale the scores alike. A fused call's default is 1 / sqrt(width of a head).", scaling
    for side, each in sides.items():
        extra = [x for x in each.calls.between if models.graphs[side].computes(x) and x not in each.calls.scales]
        if extra := [x for x in extra if not _masks(x)] or extra:
            message = (
                f"On equal queries and keys, the attention scores differ before the softmax, and not by a factor. "
                f"{sentence(models.name(side))} passes them through {call_names(extra)}."
            )
            calls = {side: extra[0], opposite(side): sides[opposite(side)].calls.softmax}
            return message, "Apply the same bias and the same cap to the scores on both sides.", calls
    return None


def _repeats(
    models: ModelPair, region: Region, a: np.ndarray, b: np.ndarray, others: dict[SideName, Call]
) -> _Words | None:
    """For arrays that repeat the same slices in other orders."""
    # Two orders of repeats are also two layouts of one value, so the repeating may have ended a region of its own.
    reordered = [models.regions[x] for x in region.sources if not models.regions[x].layout.keeps_order]
    growing = {
        side: call
        for side in SIDES
        for each in (*reordered, region)
        for call in each.subgraph(side).calls
        if not models.graphs[side].computes(call) and call.inputs and call.inputs[0] not in models.graphs[side].tables
        if models.graphs[side].size(call.outputs[0]) > models.graphs[side].size(call.inputs[0])
    }
    calls = others | growing
    for axis in range(a.ndim) if growing and len(calls) == len(SIDES) else ():
        slices, distinct = [*np.moveaxis(b, axis, 0), *np.moveaxis(a, axis, 0)], list[np.ndarray]()
        numbers = []
        for each in slices if len(slices) <= 512 else ():
            numbers.append(next((n for n, x in enumerate(distinct) if _is_close(each, x)), len(distinct)))
            distinct += [each] * (numbers[-1] == len(distinct))
        in_b, in_a = numbers[: b.shape[axis]], numbers[b.shape[axis] :]
        if 1 < len(distinct) < len(in_b) and sorted(in_a) == sorted(in_b):
            own, other = (f"{models.name(side)}'s {short_name(calls[side].place.op)}" for side in SIDES)
            message = f"{own} repeats the slices of axis {axis} in the order {listed(in_a, 8)}"
            message += f", and {other} in the order {listed(in_b, 8)}."
            fix = "Repeat them alike. For grouped key and value heads that is repeat_interleave, and not tile."
            return message, fix, calls
    return None


def _masks(call: Call) -> bool:
    return len(call.inputs) > 1 and label(call.place.op) in ("add", "sub", "where", "maskedfill")


def _centred(scores: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The kept scores, less their row's mean, which a softmax ignores."""
    rows = np.where(kept, scores.reshape(kept.shape), 0)
    return np.asarray(rows - rows.sum(-1, keepdims=True) / np.maximum(kept.sum(-1, keepdims=True), 1))[kept]


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    return rms(a - b) <= tolerances.VISIBLE * rms(b)
