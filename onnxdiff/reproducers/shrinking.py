"""Make a scene smaller while its difference stays: batch, spatial and sequence axes first, then features.

Bounds cost many replays, so a crop is tried without them, and kept if a good part of the largest difference is left.
The smallest result that then also passes with bounds is the answer.

A crop can bring a difference of its own, as between `x.sum() / 12` and `x.mean()`, and the script would then never
exit with 0. So the known repair must still remove the difference. Without one, a side that computes with a
Python number must leave its remaining elements as they were.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.program import Instruction
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.cropping import Crop, cropped
from onnxdiff.reproducers.measuring import Measurement, measure, within
from onnxdiff.reproducers.names import FEATURE_ARGUMENTS, GROUP_ARGUMENTS, RECURRENT_ROLE, WINDOW_ARGUMENTS
from onnxdiff.reproducers.scene import Scene, Stored

_KEPT = 1 / 4  # of the largest difference: less would be hard to see, and might be another one
_UNCHANGED = 1e-3  # of that difference
_MOST_RETREATS = 3
_Found = tuple[Scene, Measurement]


def shrunk(scene: Scene, attempts: int) -> _Found | None:
    """With its bounded measurement. None if even the whole scene shows no difference."""
    whole = measure(scene, bounded=False)
    if not whole.differs:
        return None
    if not _is_mended(scene, whole, _largest(whole) * _KEPT):
        scene = replace(scene, mended=None)
    if scene.mended is None and not (whole := measure(scene, bounded=True)).differs:
        return None
    history = _Search(scene, whole, attempts).run() if all(x.contiguous for x in scene.scripted_sides) else []
    for smaller in history[::-1][:_MOST_RETREATS]:
        try:
            found = measure(smaller, bounded=True)
        except NotEvaluable:
            continue
        if found.differs and _is_mended(smaller, found, found.tolerance):
            return smaller, found
    found = measure(scene, bounded=True) if scene.mended else whole
    return (scene, found) if found.differs else None


def _largest(measurement: Measurement) -> np.ndarray:
    return np.asarray(measurement.gaps.max(initial=0.0) if measurement.comparable else np.inf)


def _is_mended(scene: Scene, broken: Measurement, tolerance: np.ndarray) -> bool:
    if scene.mended is None:
        return True
    try:
        mended = measure(scene.mended, bounded=False)
    except NotEvaluable:
        return False
    return (mended.a.shape == broken.a.shape or not broken.comparable) and within(mended.a, mended.b, tolerance)


class _Search:
    def __init__(self, scene: Scene, whole: Measurement, attempts: int) -> None:
        self._now, self._seen, self._attempts = scene, whole, attempts
        self._wanted = _largest(whole) * _KEPT
        self._history: list[Scene] = []
        steps = [step for scripted in scene.scripted_sides for step in scripted.steps]
        self._arguments = [item for step in steps for item in step.call.arguments.items()]
        self._formulas = [
            name
            for name, side in (("a", scene.a), ("b", scene.b))
            if not (scene.mended or isinstance(side, Stored)) and any(map(_has_constant, side.steps))
        ]
        self._grouped = max(self._numbers(GROUP_ARGUMENTS), default=1) > 1
        self._recurrent = any(role.startswith(RECURRENT_ROLE) for step in steps for role in step.call.roles)
        weights = [scene.arrays[name].shape for name in scene.weights]
        self._features = {size for shape in weights for size in shape[:2]} | {*self._numbers(FEATURE_ARGUMENTS)}
        # Some kernels end the process on a map that is smaller than their window, or on too few channels.
        window = max([2, *self._numbers(WINDOW_ARGUMENTS), *(size for shape in weights for size in shape[2:])])
        self._least = (window - 1) * max([1, *self._numbers({"dilation"})]) + 1
        self._spatial = window > 2 or bool(self._numbers(WINDOW_ARGUMENTS))

    def run(self) -> list[Scene]:
        """Each scene is smaller than the one before it."""
        arrays = self._now.arrays
        data = sorted(arrays.keys() - self._now.weights, key=lambda name: (-arrays[name].size, name))
        for name in data[:2]:
            rank = arrays[name].ndim
            for axis in sorted(range(rank), key=lambda each: (each != 0, each == 1)):
                if not self._holds_features(arrays[name].shape, axis):
                    any(self._shorten(crop, axis) for crop in self._crops_along(name, axis, data))
        if not (self._grouped or self._recurrent) and all(is_float(arrays[name].dtype) for name in data):
            for size in sorted(self._features, reverse=True):
                self._shorten(Crop(size, None), None)
        return self._history

    def _numbers(self, names: frozenset[str] | set[str]) -> list[int]:
        values = (value if isinstance(value, list) else [value] for name, value in self._arguments if name in names)
        return [each for value in values for each in value if type(each) is int]

    def _holds_features(self, shape: tuple[int, ...], axis: int) -> bool:
        fitting = [each for each in (1, len(shape) - 1) if 0 <= each < len(shape) and shape[each] in self._features]
        if self._grouped and not fitting:
            return axis == 1
        channels_last = any(name == "data_format" and str(value).endswith("C") for name, value in self._arguments)
        return axis in (fitting[:1] if len(shape) > 3 and self._spatial and not channels_last else fitting)

    def _crops_along(self, name: str, axis: int, data: list[str]) -> list[Crop]:
        """Axes that must stay equal are cut together: those in the same position, or else all of that size."""
        shapes = {each: self._now.arrays[each].shape for each in data}
        size, back = shapes[name][axis], len(shapes[name]) - axis
        equal = {(each, at) for each in data for at, length in enumerate(shapes[each]) if length == size}
        equal = {(each, at) for each, at in equal if not self._holds_features(shapes[each], at)}
        front = {(each, at) for each, at in equal if at == axis}
        behind = {(each, at) for each, at in equal if len(shapes[each]) - at == back}
        return [Crop(size, axes) for axes in dict.fromkeys(map(frozenset, (front, behind, equal))) if axes]

    def _shorten(self, crop: Crop, axis: int | None) -> bool:
        lengths = {1} if axis == 0 else set()
        lengths |= {self._least * 2**power for power in (0, 1, 2, 4)}
        for length in sorted(each for each in lengths if each < crop.size):
            for start in dict.fromkeys(self._starts(crop.size, length, axis)):
                if self._attempts > 0 and self._accepts(replace(crop, start=start, length=length)):
                    return True
        return False

    def _starts(self, size: int, length: int, axis: int | None) -> Iterator[int]:
        """Around the worst element, and at either end."""
        if self._seen.comparable and self._seen.a.size:
            shape = self._seen.a.shape
            worst = np.unravel_index(self._seen.gaps.argmax(), shape)
            for at in sorted(range(len(shape)), key=lambda each: each != axis):
                if shape[at] == size or at == axis:
                    yield _around(int(worst[at]) * size // shape[at], length, size)
                    break
        yield 0
        yield size - length

    def _accepts(self, crop: Crop) -> bool:
        self._attempts -= 1
        try:
            smaller = cropped(self._now, crop)
            seen = measure(smaller, bounded=False)
            if len(smaller.scripted_sides) == 1:
                smaller = self._with_window(smaller, seen, crop)
                seen = measure(smaller, bounded=False)
        except NotEvaluable:
            return False
        if seen.comparable != self._seen.comparable or not (seen.a.size and seen.b.size):
            return False
        if not all(self._keeps(name, seen, crop, _largest(seen) * _UNCHANGED) for name in self._formulas):
            return False
        # A NaN or an infinity that only the crop brings is another difference.
        largest = _largest(seen)
        if largest < self._wanted or np.isinf(largest) != np.isinf(self._wanted):
            return False
        if not _is_mended(smaller, seen, largest * _KEPT):
            return False
        self._now, self._seen = smaller, seen
        self._history.append(smaller)
        return True

    def _with_window(self, smaller: Scene, seen: Measurement, crop: Crop) -> Scene:
        """A stored result can only follow a crop that leaves the live side's remaining elements as they were."""
        live, name = ("a", "b") if isinstance(smaller.b, Stored) else ("b", "a")
        stored, shape = getattr(smaller, name), getattr(seen, live).shape
        if smaller.arrangement or not self._seen.comparable or stored.result.value.ndim != len(shape):
            raise NotEvaluable("the stored result cannot be cropped alike")
        result = stored.result.rearranged(lambda array: crop.window(array, shape))
        if result.shape != shape or not self._keeps(live, seen, crop, result.radius / 2):
            raise NotEvaluable("the crop changes the remaining elements")
        change: dict[str, Any] = {name: replace(stored, result=result)}
        return replace(smaller, **change, mended=smaller.mended and replace(smaller.mended, **change))

    def _keeps(self, side: str, seen: Measurement, crop: Crop, tolerance: np.ndarray) -> bool:
        before, after = getattr(self._seen, side), getattr(seen, side)
        return before.ndim == after.ndim and within(after, crop.window(before, after.shape), tolerance)


def _has_constant(step: Instruction) -> bool:
    return any(isinstance(step.call.arguments.get(name), int | float) for name in ("other", "y", "scale"))


def _around(position: int, length: int, size: int) -> int:
    return max(0, min(position - length // 2, size - length))
