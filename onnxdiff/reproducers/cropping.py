"""Cut a scene's arrays down, and adapt the arguments that repeat their sizes."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdiff.core.program import Instruction
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.arrangement import rescaled
from onnxdiff.reproducers.measuring import Arrays, leaf_value, replayed
from onnxdiff.reproducers.names import FEATURE_ARGUMENTS, RESHAPES, SHAPE_ARGUMENTS
from onnxdiff.reproducers.scene import Scene, ScriptSide, Stored


@dataclass(frozen=True)
class Crop:
    size: int
    axes: frozenset[tuple[str, int]] | None
    """Arrays and their axes. None stands for features: every axis and every layer's argument of this size."""
    start: int = 0
    length: int = 0

    def cut(self, array: np.ndarray, axes: list[int]) -> np.ndarray:
        window = slice(self.start, self.start + self.length)
        return array[tuple(window if axis in axes else slice(None) for axis in range(array.ndim))] if axes else array

    def window(self, result: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The part of an earlier result that lies where the crop does, also behind a stride."""
        starts = [
            0 if old == new else self.start * old // self.size for old, new in zip(result.shape, shape, strict=True)
        ]
        return result[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]


def cropped(scene: Scene, crop: Crop) -> Scene:
    """Raises `NotEvaluable` where a reshape cannot follow. A stored result is left as it is."""
    arrays = {}
    for name, array in scene.arrays.items():
        fitting = [axis for axis, size in enumerate(array.shape) if size == crop.size]
        arrays[name] = crop.cut(array, [axis for axis in fitting if crop.axes is None or (name, axis) in crop.axes])
    a, b = (x if isinstance(x, Stored) else _adapted(x, scene.arrays, arrays, crop) for x in (scene.a, scene.b))
    return replace(scene, arrays=arrays, a=a, b=b, mended=scene.mended and cropped(scene.mended, crop))


def _adapted(scripted: ScriptSide, old: Arrays, new: Arrays, crop: Crop) -> ScriptSide:
    """Runs the side on the old and the new arrays as far as its last reshape, to see what reaches each."""
    steps = [_with_features(step, crop) if crop.axes is None else step for step in scripted.steps]
    last = max((index for index, step in enumerate(steps) if _shape_argument(step)), default=-1)
    if last < 0:
        return replace(scripted, steps=tuple(steps))
    before, after = ({key: leaf_value(leaf, arrays) for key, leaf in scripted.leaves.items()} for arrays in (old, new))
    for index, was in enumerate(scripted.steps[: last + 1]):
        _run(scripted, was, before)
        if name := _shape_argument(was):
            key = was.operands[0]
            shape = rescaled(before[key].shape, after[key].shape, before[was.call.outputs[0]].shape)
            steps[index] = _with_shape(steps[index], name, shape)
        if index < last:
            _run(scripted, steps[index], after)
    return replace(scripted, steps=tuple(steps))


def _run(scripted: ScriptSide, step: Instruction, values: dict[Hashable, np.ndarray]) -> None:
    values.update(zip(step.call.outputs, replayed(scripted, step, [values[key] for key in step.operands]), strict=True))


def _with_features(step: Instruction, crop: Crop) -> Instruction:
    def resized(value: Any) -> Any:
        if isinstance(value, list):
            return [resized(each) for each in value]
        return crop.length if value == crop.size else value

    arguments = {**step.call.arguments, **step.overrides}
    changes = {name: resized(value) for name, value in arguments.items() if name in FEATURE_ARGUMENTS}
    return replace(step, overrides={**step.overrides, **{k: v for k, v in changes.items() if v != arguments[k]}})


def _shape_argument(step: Instruction) -> str | None:
    if step.call.place.op.rpartition(".")[2] not in RESHAPES:
        return None
    return next((name for name in SHAPE_ARGUMENTS if isinstance(step.call.arguments.get(name), list)), None)


def _with_shape(step: Instruction, name: str, shape: tuple[int, ...]) -> Instruction:
    written = {**step.call.arguments, **step.overrides}[name]
    if len(written) != len(shape) or not all(isinstance(size, int) for size in written):
        raise NotEvaluable("the shape of a reshape is itself computed")
    sizes = [new if old > 0 else old for old, new in zip(written, shape, strict=True)]
    return replace(step, overrides={**step.overrides, name: sizes})
