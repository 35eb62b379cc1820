"""Set up the scenes that may show a forward finding, the likeliest first."""

import keyword
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import moves
from onnxdiff.core.layout import Layout
from onnxdiff.core.program import Instruction, without_dropout
from onnxdiff.core.regions import Region, Subgraph
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.diagnose.causes.inverted_mask import inverted_source
from onnxdiff.diagnose.fixes import find_fix
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reproducers.arrangement import Arrangement
from onnxdiff.reproducers.expressions import is_hidden, obstacle
from onnxdiff.reproducers.names import FROM_DATA
from onnxdiff.reproducers.scene import Leaf, NoReproducer, Scene, ScriptSide, Stored
from onnxdiff.reproducers.spans import joined
from onnxdiff.reproducers.trimming import trimmed
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.changes import DataOf, SameWeights
from onnxdiff.verify.experiment import Experiment, attempt, on_same_weights
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.model_pair import ModelPair


class SceneBuilder:
    """Gathers the arrays of one scene, under names that can be variables."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.weights: set[str] = set()

    def store(self, wanted: str, array: np.ndarray, *, weight: bool = False) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else "tensor"
        name, count = stem, 1
        while name in self.arrays and not same_bits(self.arrays[name], array):
            count += 1
            name = f"{stem}{count}"
        self.arrays[name] = array
        self.weights |= {name} if weight else set()
        return name

    def scripted(
        self,
        side: Evaluator,
        subgraph: Subgraph,
        given: Mapping[Hashable, Leaf],
        prefix: str,
        own: Mapping[str, np.ndarray],
    ) -> ScriptSide:
        """`given` has the leaves that exist already, by source or by value. `own` replaces recorded parameters."""
        leaves: dict[Hashable, Leaf] = {}
        steps: list[Instruction] = []
        computed: set[str] = set()

        def key_of(reader: int | None, name: str, role: str) -> Hashable:
            key = subgraph.feeds.get((reader, name), name)
            if key in given:
                leaves[key] = given[key]
            elif key not in computed and key not in leaves:
                value = side.capture.values[name]
                weight = value.kind == "parameter"
                owner = "a" if prefix and name not in own else prefix
                stem = f"{owner}_{_stem(role, 'weight' if weight else 'x')}"
                array = self.store(stem, own.get(name, side.capture.tensors[name]), weight=weight)
                leaves[key] = Leaf(array, value.dtype, origin=name if weight else "")
            return key

        for call in subgraph.calls:
            if not _is_table(call):
                roles = [*call.roles, *[""] * len(call.inputs)]
                operands = tuple(key_of(call.index, name, role) for name, role in zip(call.inputs, roles, strict=False))
                steps.append(Instruction(call, operands, call.outputs, without_dropout(call)))
                computed.update(call.outputs)
        output = key_of(None, subgraph.output, "")
        return ScriptSide(side, leaves, tuple(steps), output)


def of_regions(models: ModelPair, indices: Collection[int], finding: Finding) -> Iterator[Scene]:
    region = joined(models, indices)
    if finding.verified:
        yield from _of_mask(models, region)
    first: SideName = finding.side if finding.side and finding.cause != "weights" else "b"
    for data in sorted(SIDES, key=lambda side: side != first):
        own_weights, builder = Experiment(models, changes=(DataOf(data),)), SceneBuilder()
        experiment = own_weights.changed(SameWeights())
        if finding.cause == "weights":
            own = scene_of(region, own_weights, builder=builder)
            mended = scene_of(region, experiment, builder=builder, prefix="mended")
            scene = replace(own, weights=mended.weights, mended=mended)
        else:
            scene = scene_of(region, experiment)
            scene = replace(scene, mended=_fixed(region, experiment, scene) if finding.verified else None)
        if (shorter := trimmed(scene)) is not scene:
            yield shorter
        yield scene
    if finding.cause == "kernel" and finding.side:
        yield scene_of(region, on_same_weights(models).changed(DataOf(finding.side)), strided=finding.side)


def _of_mask(models: ModelPair, region: Region) -> Iterator[Scene]:
    """A mask of -1e9 and one of -inf agree only after the softmax, so the script has to go on that far."""
    experiment = on_same_weights(models)
    if not (found := attempt(inverted_source, experiment, region)):
        return
    source, span = found
    whole = scene_of(joined(models, span), experiment)
    if isinstance(whole.a, ScriptSide):
        leaves = {key: replace(leaf, inverted=key == source) for key, leaf in whole.a.leaves.items()}
        yield trimmed(replace(whole, mended=replace(whole, a=replace(whole.a, leaves=leaves))))


def both_scripted(scene: Scene) -> list[ScriptSide]:
    if len(scene.scripted_sides) < len(SIDES):
        raise NoReproducer("one side's calls cannot be written out, and it needs both")
    return scene.scripted_sides


def scene_of(
    region: Region,
    experiment: Experiment,
    strided: SideName | None = None,
    builder: SceneBuilder | None = None,
    prefix: str = "a",
) -> Scene:
    """Both sides of a region on one input. The `strided` side makes its views again, from its own recorded values.

    `prefix` marks the weights that A takes from B, where it cannot read them from B's arrays.
    """
    models, builder = experiment.models, builder or SceneBuilder()
    sides: dict[SideName, ScriptSide | Stored] = {}
    inputs: dict[Hashable, str] = {}
    reasons: list[str] = []
    for side in reversed(SIDES):
        evaluator, subgraph = models.sides[side], region.subgraph(side)
        if reason := why_not(evaluator, subgraph):
            reasons.append(reason)
            result = (experiment.by("native") if evaluator.replay else experiment).result(region, side)
            sides[side] = Stored(result, f"{models.name(side)} (stored)")
            continue
        subgraph = _with_views(evaluator, subgraph) if side == strided else subgraph
        given: dict[Hashable, Leaf] = {}
        for (reader, value), source in sorted(subgraph.feeds.items(), key=lambda item: item[1]):
            earlier = models.regions[source]
            identity = earlier.b.output if experiment.data == "b" else source
            if identity not in inputs:
                inputs[identity] = builder.store(_input_name(evaluator, reader, value), experiment.feed(source, "b"))
            arrangement = (
                Arrangement.of(earlier.layout, builder.arrays[inputs[identity]].shape) if side == "a" else None
            )
            given[source] = Leaf(inputs[identity], evaluator.capture.values[value].dtype, arrangement)
        own = experiment.transferred(region, side)
        if isinstance(other := sides.get("b"), ScriptSide):
            given |= _shared_weights(models, other, builder, own)
        sides[side] = replace(
            builder.scripted(evaluator, subgraph, given, prefix if side == "a" else "", own), contiguous=side != strided
        )
    arrangement = Arrangement.of(region.layout, models.sides["b"].capture.values[region.b.output].shape)
    scene = Scene(builder.arrays, frozenset(builder.weights), sides["a"], sides["b"], arrangement)
    if reasons and not any(scripted.steps for scripted in scene.scripted_sides):
        raise NoReproducer(reasons[0])
    return scene


def of_call(side: Evaluator, call: Call) -> Iterator[Scene]:
    """One call against its fragment in float64."""
    alone = Subgraph(call.outputs[0], (call,), {})
    if call.fragment is None or (reason := why_not(side, alone)):
        raise NoReproducer(reason if call.fragment else "the call has no ONNX form to hold it against")
    tensors = side.capture.tensors
    reference = evaluate(call.fragment, [exact(tensors[name]) for name in call.inputs], native=True)
    source = "its ONNX export, in float64" if side.audits[call.index].result == "exporter" else "a float64 reference"
    for name, expected in zip(call.outputs, reference, strict=False):
        if expected.shape == tensors[name].shape and deviation(exact(tensors[name]), expected).agrees:
            continue
        for subgraph in (replace(alone, output=name), _with_views(side, replace(alone, output=name))):
            builder = SceneBuilder()
            scripted = replace(builder.scripted(side, subgraph, {}, "", {}), contiguous=len(subgraph.calls) == 1)
            yield Scene(builder.arrays, frozenset(builder.weights), scripted, Stored(expected, source))


def _is_table(call: Call) -> bool:
    """Whether it only brings in an array, which the script then has among its data."""
    return not call.inputs and (is_hidden(call) or call.place.op.rpartition(".")[2] in FROM_DATA)


def _input_name(side: Evaluator, reader: int | None, value: str) -> str:
    if side.capture.values[value].dtype == "bool":
        return "mask"
    call = None if reader is None else side.capture.calls[reader]
    return _stem(dict(zip(call.inputs, call.roles, strict=False)).get(value, "") if call else "", "x")


def _stem(role: str, otherwise: str) -> str:
    return otherwise if re.fullmatch(r"(input|x|y|other|self|tensors|arg\d+)?(\.\d+)?", role) else role


def why_not(side: Evaluator, subgraph: Subgraph) -> str | None:
    """A side that is not live came from a file, and what a file says is never turned into code."""
    framework = side.framework
    if framework.syntax is None or not side.live:
        return "only the calls of a live Paddle or torch model can be written out"
    return next(filter(None, (obstacle(framework, call) for call in subgraph.calls if not _is_table(call))), None)


def _with_views(side: Evaluator, subgraph: Subgraph) -> Subgraph:
    """The subgraph with the calls before it that only move elements, since they set its operands' strides."""
    framework, calls = side.framework, {call.index: call for call in subgraph.calls}
    needed = {name for call in subgraph.calls for name in call.inputs}
    for call in reversed(side.capture.calls[: max(calls, default=0)]):
        if moves(call) and not needed.isdisjoint(call.outputs) and not obstacle(framework, call):
            calls[call.index] = call
            needed.update(call.inputs)
    return Subgraph(subgraph.output, tuple(calls[index] for index in sorted(calls)), {})


def _shared_weights(
    models: ModelPair, b: ScriptSide, builder: SceneBuilder, own: Mapping[str, np.ndarray]
) -> dict[Hashable, Leaf]:
    """A's parameters that are B's, or their transposes, and so need no array of their own."""
    capture, shared = models.sides["a"].capture, dict[Hashable, Leaf]()
    for pair in models.weights:
        name, partner = pair.a.piece.parameter, b.leaves.get(pair.b.piece.parameter)
        if partner is None:
            continue
        mine, theirs = own.get(name, capture.tensors[name]), builder.arrays[partner.array]
        leaf = Leaf(partner.array, capture.values[name].dtype, origin=name)
        if mine.ndim == 2 and np.array_equal(mine, theirs.T):
            shared[name] = replace(
                leaf, arrangement=Arrangement(Layout.transposing(theirs.shape, (1, 0)), theirs.shape)
            )
        elif np.array_equal(mine, theirs):
            shared[name] = leaf
    return shared


def _fixed(region: Region, experiment: Experiment, scene: Scene) -> Scene | None:
    if len(scene.scripted_sides) < len(SIDES):
        return None
    before = experiment.by("bare").compare(region).divergence
    fix = find_fix(experiment, region, align_calls(experiment.models, region), before, FreshExperiments(experiment))
    if fix is None or not isinstance(scripted := getattr(scene, fix.side), ScriptSide):
        return None
    steps = tuple(
        replace(step, overrides={**step.overrides, **fix.arguments}) if step.call is fix.call else step
        for step in scripted.steps
    )
    scripted = replace(scripted, steps=steps)
    return replace(scene, a=scripted) if fix.side == "a" else replace(scene, b=scripted)
