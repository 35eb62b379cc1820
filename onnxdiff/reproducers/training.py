"""Set up the scenes that may show a difference in a gradient or in a running statistic."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from onnxdiff.core.arrays import is_float
from onnxdiff.core.draws import seeded
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.reproducers.arrangement import Arrangement
from onnxdiff.reproducers.forward import SceneBuilder, both_scripted, scene_of
from onnxdiff.reproducers.scene import Backward, Leaf, Scene, ScriptSide
from onnxdiff.reproducers.spans import joined
from onnxdiff.verify.experiment import on_same_weights
from onnxdiff.verify.gradients.agreement import disagreements
from onnxdiff.verify.gradients.groups import GradientContext, Group, Target
from onnxdiff.verify.model_pair import ModelPair


def of_gradients(context: GradientContext, indices: Collection[int]) -> Iterator[Scene]:
    """A kernel can take another path when its input needs no gradient, so that is tried too."""
    models, region = context.models, joined(context.models, indices)
    floats = {source for source in region.sources if is_float(models.recorded(models.regions[source], "b").dtype)}
    for live in (floats, set[int]()):
        group = Group(context, indices, live)
        for found in sorted(disagreements(group), key=lambda each: -each.deviation.relative):
            if place := _place_of(models, found.target):
                yield _differentiated(group, region, *place)


def of_state(models: ModelPair, region: Region) -> Iterator[Scene]:
    """One for each pair of buffers that the region's calls write. Both sides start from B's old values."""
    scene = scene_of(region, on_same_weights(models))
    a, b = both_scripted(scene)
    for pair in models.weights:
        names = pair.a.piece.parameter, pair.b.piece.parameter
        if names[0] in a.leaves and names[1] in b.leaves and a.leaves[names[0]].array == b.leaves[names[1]].array:
            last_a, last_b = _last_value(a, names[0]), _last_value(b, names[1])
            if (last_a, last_b) != names:
                yield replace(scene, a=replace(a, output=last_a), b=replace(b, output=last_b), arrangement=None)


def _last_value(scripted: ScriptSide, buffer: str) -> str:
    last = scripted.side.capture.state.get(buffer, buffer)
    return last if any(last in step.call.outputs for step in scripted.steps) else buffer


def _place_of(models: ModelPair, target: Target) -> tuple[dict[SideName, Hashable], Arrangement | None] | None:
    """Each side's leaf for a target, and how their gradients line up. None for a part of a packed weight."""
    keys = {side: target.keys[side][0] for side in SIDES}
    if (pair := target.pair) is None:
        source = models.regions[min(target.sources)]
        arrangement = Arrangement.of(source.layout, models.recorded(source, "b").shape)
        return (keys, arrangement) if len(target.sources) == 1 else None
    if not pair.a.piece.is_whole or not pair.b.piece.is_whole or not (pair.layout and pair.layout.keeps_order):
        return None
    a, b = (models.sides[side].capture.values[pair[side].piece.parameter] for side in SIDES)
    if pair.a.piece.transposed == pair.b.piece.transposed:
        return keys, Arrangement.of(Layout.flat(a.shape), b.shape)
    return keys, Arrangement.of(Layout((b.shape[0], b.size // b.shape[0]), (1, 0), a.shape), b.shape)


def _differentiated(
    group: Group, region: Region, keys: dict[SideName, Hashable], arrangement: Arrangement | None
) -> Scene:
    models, builder = group.context.models, SceneBuilder()
    upstream = builder.store("upstream", seeded(region.index, models.recorded(region, "b").shape))
    forward = scene_of(region, on_same_weights(models), builder=builder)
    read = next(x.leaves[keys[s]] for s, x in zip(SIDES, both_scripted(forward), strict=True) if keys[s] in x.leaves)
    scripted_sides = []
    for side, scripted in zip(SIDES, both_scripted(forward), strict=True):
        wanted = group.passes[side].wanted
        seed = Leaf(upstream, models.recorded(region, side).dtype.name, forward.arrangement if side == "a" else None)
        # A side that does not read the tensor gives it a gradient of zero.
        leaves = {keys[side]: replace(read, arrangement=arrangement if side == "a" else None), **scripted.leaves}
        cuts = group.gradients[side].cuts
        scripted_sides.append(
            replace(
                scripted,
                leaves={key: replace(x, takes_gradient=key in wanted) for key, x in leaves.items()},
                backward=Backward(seed, keys[side], cuts),
            )
        )
    return replace(forward, a=scripted_sides[0], b=scripted_sides[1], arrangement=arrangement)
