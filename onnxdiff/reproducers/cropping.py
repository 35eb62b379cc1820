"""Cut an experiment's arrays down, and adapt the arguments that repeat their sizes."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.arrangement import rescaled
from onnxdiff.reproducers.dialects import FEATURE_ARGUMENTS, RESHAPES, SHAPE_ARGUMENTS
from onnxdiff.reproducers.experiment import Experiment, Step, Stored, Track
from onnxdiff.reproducers.measuring import Arrays, leaf_value, replayed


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


def cropped(experiment: Experiment, crop: Crop) -> Experiment:
    """Raises `NotEvaluable` where a reshape cannot follow. A stored result is left as it is."""
    arrays = {}
    for name, array in experiment.arrays.items():
        fitting = [axis for axis, size in enumerate(array.shape) if size == crop.size]
        arrays[name] = crop.cut(array, [axis for axis in fitting if crop.axes is None or (name, axis) in crop.axes])
    a, b = (side if isinstance(side, Stored) else _adapted(side, arrays, crop) for side in (experiment.a, experiment.b))
    return replace(experiment, arrays=arrays, a=a, b=b, mended=experiment.mended and cropped(experiment.mended, crop))


def _adapted(track: Track, arrays: Arrays, crop: Crop) -> Track:
    steps = [_with_features(step, crop) if crop.axes is None else step for step in track.steps]
    last = max((index for index, step in enumerate(steps) if _shape_argument(step)), default=-1)
    values: dict[Hashable, np.ndarray] = {key: leaf_value(leaf, arrays) for key, leaf in track.leaves.items()}
    for index, step in enumerate(steps[: last + 1]):
        operands = [values[key] for key in step.operands]
        steps[index] = step = _with_shape(track, step, operands)
        if index < last:
            values.update(zip(step.call.outputs, replayed(track, step, operands), strict=True))
    return replace(track, steps=tuple(steps))


def _with_features(step: Step, crop: Crop) -> Step:
    def resized(value: Any) -> Any:
        if isinstance(value, list):
            return [resized(each) for each in value]
        return crop.length if value == crop.size else value

    arguments = {**step.call.arguments, **step.overrides}
    changes = {name: resized(value) for name, value in arguments.items() if name in FEATURE_ARGUMENTS}
    return replace(step, overrides={**step.overrides, **{k: v for k, v in changes.items() if v != arguments[k]}})


def _shape_argument(step: Step) -> str | None:
    if step.call.place.op.rpartition(".")[2] not in RESHAPES:
        return None
    return next((name for name in SHAPE_ARGUMENTS if isinstance(step.call.arguments.get(name), list)), None)


def _with_shape(track: Track, step: Step, operands: list[np.ndarray]) -> Step:
    if (name := _shape_argument(step)) is None:
        return step
    values, written = track.side.capture.values, step.call.arguments[name]
    shape = rescaled(values[step.call.inputs[0]].shape, operands[0].shape, values[step.call.outputs[0]].shape)
    if len(written) != len(shape) or not all(isinstance(size, int) for size in written):
        raise NotEvaluable("the shape of a reshape is itself computed")
    sizes = [new if old > 0 else old for old, new in zip(written, shape, strict=True)]
    return replace(step, overrides={**step.overrides, name: sizes})
