"""Judge the two optimizers' updates, on equal weights and gradients at every step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import norm, relative_gap
from onnxdiff.core.report import SideName
from onnxdiff.recording.trainer import StepInput, StepOutput, Trajectory, stored
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import Side
from onnxdiff.verify.gradients.comparison import as_in_a
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.comparison import storing_error

_DECAYS = ("beta1", "beta2", "decay")


@dataclass(frozen=True)
class UpdateMismatch:
    """A parameter of A whose update differs, at the first step where it does."""

    name: str
    step: int
    """Counted from 0."""
    relative: float
    example: tuple[float, float]
    """The two updates of the element that is furthest outside its bound."""
    idle: bool
    """One side did not move it at all."""


class Updates:
    """B trains freely. A's optimizer is given B's weights and gradients of each step."""

    def __init__(self, models: ModelPair, sides: Mapping[SideName, Side], trajectory: Trajectory, folder: Path) -> None:
        self.sides, self._a, self._trajectory, self._folder = sides, sides["a"], trajectory, folder
        own, other = models.sides["a"].capture, models.sides["b"].capture
        states = [
            {name: other.tensors[name] for name in trajectory.steps[0].weights},
            *(s.weights for s in trajectory.steps),
        ]
        sizes: dict[str, int] = {}
        for pair in models.weights:
            name, partner = pair.a.piece.parameter, pair.b.piece.parameter
            if pair.layout and partner in states[0] and own.values[name].requires_grad:
                sizes[name] = sizes.get(name, 0) + pair.a.piece.size
        self.names = [name for name in sizes if sizes[name] >= own.values[name].size]
        """A's parameters that both sides train."""
        partners = {pair.a.piece.parameter: pair.b.piece.parameter for pair in models.weights}
        self.partners = {name: partners[name] for name in self.names}
        self.weights = [stored(as_in_a(models, state, own.tensors), folder) for state in states]
        """B's, as A holds them: at the start, and after each step."""
        self._step_inputs = [
            StepInput(weights, stored(as_in_a(models, step.gradients), folder), step.loss)
            for weights, step in zip(self.weights, trajectory.steps, strict=False)
        ]
        starts = zip([stored(states[0], folder), *states[1:]], trajectory.steps, strict=False)
        self.inputs: Mapping[SideName, Sequence[StepInput]] = {
            "a": self._step_inputs,
            "b": [StepInput(weights, step.gradients, step.loss) for weights, step in starts],
        }
        """What B had at each step, as each side holds it."""

    def follow(self, changes: Mapping[str, Any]) -> Trajectory:
        return self._a.follow(self._step_inputs, changes)

    def misses(self, followed: Trajectory) -> list[UpdateMismatch]:
        return self.weigh(followed)[0]

    def weigh(self, followed: Trajectory) -> tuple[list[UpdateMismatch], list[float]]:
        """The misses, and for each step the largest error as a multiple of its bound."""
        with np.errstate(all="ignore"):
            found = {name: self._weigh(followed, name, ()) for name in self.names}
            # Weight decay can cancel a gradient, and Adam then magnifies what rounding leaves of it.
            found |= {name: self._weigh(followed, name, self._shaken) for name, (miss, _) in found.items() if miss}
        by_step = zip(*(excess for _, excess in found.values()), strict=True)
        return [miss for miss, _ in found.values() if miss], [max(excess) for excess in by_step]

    def residual(self, followed: Trajectory) -> float:
        """The summed distance to B's weights. Unlike a bound on each element, it shows a small effect on them all."""
        steps = zip(followed.steps, self.weights[1:], strict=True)
        return sum(
            float(np.abs(_wide(taken.weights[name]) - _wide(theirs[name])).sum(dtype=np.float64))
            for taken, theirs in steps
            for name in self.names
        )

    @cached_property
    def _slack(self) -> float:
        """How far the gradients that the two optimizers work with may be apart. Clipping sums over all of them."""
        unit, first = formats.unit_of([]), self._step_inputs[0].gradients
        if not self._clips:
            return tolerances.WEIGHT * unit
        norms = [norm(each.gradients.values()) for each in self._step_inputs]
        count = sum(gradient.size for gradient in first.values())
        guard = tolerances.CLIP_GUARD / max(min(norms), np.sqrt(tolerances.CLIP_GUARD))
        return float((tolerances.WEIGHT + np.sqrt(count)) * unit + guard)

    @cached_property
    def _clips(self) -> bool:
        return any("clipping" in trajectory.steps[0].settings for trajectory in (self._trajectory, self.plain))

    @cached_property
    def plain(self) -> Trajectory:
        return self.follow({})

    @cached_property
    def _shaken(self) -> list[tuple[StepInput, StepOutput]]:
        """A's steps from weights that are off by the slack. Unlike a scaled gradient, clipping does not undo that."""
        step_inputs = []
        for step_input in self._step_inputs:
            weights = {name: np.asarray(x * (1 + self._slack), x.dtype) for name, x in step_input.weights.items()}
            step_inputs.append(replace(step_input, weights=stored(weights, self._folder)))
        return list(zip(step_inputs, self._a.follow(step_inputs, {}).steps, strict=True))

    def _weigh(
        self, followed: Trajectory, name: str, shaken: Sequence[tuple[StepInput, StepOutput]]
    ) -> tuple[UpdateMismatch | None, list[float]]:
        settings = self._trajectory.steps[0].settings
        decay = max((s.value for key in _DECAYS if (s := settings.get(key)) and s.value < 1), default=0.0)
        unit = formats.unit_of([self.weights[0][name]])
        relative = tolerances.UPDATE * unit + tolerances.BIAS_CORRECTION * formats.unit_of([]) / (1 - decay)
        relative += self._slack
        largest, response = np.float32(0), np.float32(0)
        miss, excess = None, []
        for index, taken in enumerate(followed.steps):
            old, theirs, ours = (_wide(x[name]) for x in (self.weights[index], self.weights[index + 1], taken.weights))
            largest = np.fmax(largest, np.abs(theirs - old))
            bound = relative * largest + storing_error(old, unit)
            if shaken:
                moved = _wide(shaken[index][1].weights[name]) - _wide(shaken[index][0].weights[name])
                response = np.fmax(response, np.abs(moved - (_wide(self.plain.steps[index].weights[name]) - old)))
                bound = bound + tolerances.RESPONSE * response
            distance, broken = np.abs(ours - theirs), np.isnan(ours) != np.isnan(theirs)
            excess.append(np.inf if broken.any() else float(np.fmax.reduce(distance / bound, axis=None, initial=0)))
            if miss is None and (outside := (distance > bound) | broken).any():
                miss = _miss(name, index, ours - old, theirs - old, outside)
        return miss, excess


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _miss(name: str, step: int, ours: np.ndarray, theirs: np.ndarray, outside: np.ndarray) -> UpdateMismatch:
    worst = np.argmax(np.where(outside, np.abs(ours - theirs), -1))
    relative = relative_gap(ours, theirs)
    example = float(ours.flat[worst]), float(theirs.flat[worst])
    return UpdateMismatch(name, step, relative, example, ours.any() != theirs.any())
