"""Set up the experiments that may show a difference in a gradient or in a running statistic."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from onnxdiff.judge.bench import SIDES, Bench, Setup
from onnxdiff.match.layout import Layout
from onnxdiff.match.regions import Region
from onnxdiff.reference.bounded import is_float
from onnxdiff.report.model import SideName
from onnxdiff.reproducers.arrangement import Arrangement
from onnxdiff.reproducers.experiment import Backward, Experiment, Leaf, Track
from onnxdiff.reproducers.spans import joined
from onnxdiff.reproducers.staging import Stage, both_tracks, staged
from onnxdiff.training.agreement import disagreements
from onnxdiff.training.groups import Group, Target, Workshop
from onnxdiff.training.trial import seeded


def of_gradients(shop: Workshop, indices: Collection[int]) -> Iterator[Experiment]:
    """A kernel can take another path when its input needs no gradient, so that is tried too."""
    bench, region = shop.bench, joined(shop.bench, indices)
    floats = {source for source in region.sources if is_float(bench.recorded(bench.regions[source], "b").dtype)}
    for live in (floats, set[int]()):
        group = Group(shop, indices, live)
        for found in sorted(disagreements(group), key=lambda each: -each.deviation.relative):
            if place := _place_of(bench, found.target):
                yield _differentiated(group, region, *place)


def of_state(bench: Bench, region: Region) -> Iterator[Experiment]:
    """One for each pair of buffers that the region's calls write. Both sides start from B's old values."""
    experiment = staged(bench, region, Setup(borrow=True))
    a, b = both_tracks(experiment)
    for pair in bench.weights:
        names = pair.a.piece.parameter, pair.b.piece.parameter
        if names[0] in a.leaves and names[1] in b.leaves and a.leaves[names[0]].array == b.leaves[names[1]].array:
            last_a, last_b = _last_value(a, names[0]), _last_value(b, names[1])
            if (last_a, last_b) != names:
                yield replace(experiment, a=replace(a, output=last_a), b=replace(b, output=last_b), arrangement=None)


def _last_value(track: Track, buffer: str) -> str:
    last = track.side.capture.state.get(buffer, buffer)
    return last if any(last in step.call.outputs for step in track.steps) else buffer


def _place_of(bench: Bench, target: Target) -> tuple[dict[SideName, Hashable], Arrangement | None] | None:
    """Each side's leaf for a target, and how their gradients line up. None for a part of a packed weight."""
    keys = {side: target.keys[side][0] for side in SIDES}
    if (pair := target.pair) is None:
        source = bench.regions[min(target.sources)]
        arrangement = Arrangement.of(source.layout, bench.recorded(source, "b").shape)
        return (keys, arrangement) if len(target.sources) == 1 else None
    if (
        pair.a.piece.index is not None
        or pair.b.piece.index is not None
        or not (pair.layout and pair.layout.keeps_order)
    ):
        return None
    a, b = (bench.sides[side].capture.values[getattr(pair, side).piece.parameter] for side in SIDES)
    if pair.a.piece.transposed == pair.b.piece.transposed:
        return keys, Arrangement.of(Layout.flat(a.shape), b.shape)
    return keys, Arrangement.of(Layout((b.shape[0], b.size // b.shape[0]), (1, 0), a.shape), b.shape)


def _differentiated(
    group: Group, region: Region, keys: dict[SideName, Hashable], arrangement: Arrangement | None
) -> Experiment:
    bench, stage = group.shop.bench, Stage()
    upstream = stage.store("upstream", seeded(region.index, bench.recorded(region, "b").shape))
    forward = staged(bench, region, Setup(borrow=True), stage=stage)
    read = next(x.leaves[keys[s]] for s, x in zip(SIDES, both_tracks(forward), strict=True) if keys[s] in x.leaves)
    tracks = []
    for side, track in zip(SIDES, both_tracks(forward), strict=True):
        trial = group.trials[side]
        wanted = dict(zip(trial.keys, trial.program.wanted, strict=True))
        seed = Leaf(upstream, bench.recorded(region, side).dtype.name, forward.arrangement if side == "a" else None)
        # A side that does not read the tensor gives it a gradient of zero.
        leaves = {keys[side]: replace(read, arrangement=arrangement if side == "a" else None), **track.leaves}
        cuts = group.gradients[side].cuts
        tracks.append(
            replace(
                track,
                leaves={key: replace(x, takes_gradient=wanted.get(key, False)) for key, x in leaves.items()},
                steps=tuple(replace(step, cuts_gradient=step.call.index in cuts) for step in track.steps),
                backward=Backward(group.shop.differentiate[side], seed, keys[side]),
            )
        )
    return replace(forward, a=tracks[0], b=tracks[1], arrangement=arrangement)
