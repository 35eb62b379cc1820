"""Leave out the opening reshapes and transposes, as far as both sides arrive at the same array."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from onnxdiff.core.graph import moves
from onnxdiff.reproducers.measuring import Arrays, leaf_value, replayed
from onnxdiff.reproducers.scene import Leaf, Scene, ScriptSide

_Views = list[tuple[Hashable, np.ndarray]]


def trimmed(scene: Scene) -> Scene:
    """The scene itself where there is nothing to leave out."""
    arrays, scripted_sides = dict(scene.arrays), scene.scripted_sides
    if len(scripted_sides) < 2:
        return scene
    inputs = {leaf.array for leaf in scripted_sides[0].leaves.values()} & {
        leaf.array for leaf in scripted_sides[1].leaves.values()
    }
    ends: list[dict[Hashable, Leaf]] = [{}, {}]
    for name in sorted(inputs - scene.weights):
        a, b = (_views(scripted, arrays, name)[::-1] for scripted in scripted_sides)
        if same := next(((x, y) for x in a for y in b if np.array_equal(x[1], y[1])), None):
            arrays[name] = same[1][1]
            for found, (key, view) in zip(ends, same, strict=True):
                found[key] = Leaf(name, view.dtype.name)

    def cut(whole: Scene) -> Scene:
        a, b = map(_starting_at, whole.scripted_sides, ends)
        return replace(whole, arrays=arrays, a=a, b=b, mended=whole.mended and cut(whole.mended))

    shorter = cut(scene)
    return (
        shorter
        if sum(len(x.steps) for x in shorter.scripted_sides) < sum(len(x.steps) for x in scripted_sides)
        else scene
    )


def _views(scripted: ScriptSide, arrays: Arrays, name: str) -> _Views:
    """The leaf of this array, and then each step's result for as long as one step alone reads it and only moves it."""
    views = [(key, leaf_value(leaf, arrays)) for key, leaf in scripted.leaves.items() if leaf.array == name]
    if len(views) > 1:
        return []
    while len(readers := [step for step in scripted.steps if views[-1][0] in step.operands]) == 1:
        (step,) = readers
        if not (moves(step.call) and len(step.operands) == len(step.call.outputs) == 1):
            break
        views.append((step.call.outputs[0], replayed(scripted, step, [views[-1][1]])[0]))
    return views


def _starting_at(scripted: ScriptSide, starts: dict[Hashable, Leaf]) -> ScriptSide:
    steps, gone = list(scripted.steps), set[Hashable](starts)
    for step in reversed(scripted.steps):
        if not gone.isdisjoint(step.call.outputs):
            steps = [each for each in steps if each is not step]
            gone.update(step.operands)
    leaves = {key: leaf for key, leaf in scripted.leaves.items() if key not in gone}
    return replace(scripted, leaves=leaves | starts, steps=tuple(steps))
