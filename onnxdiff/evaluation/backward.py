"""One side's backward pass through some calls, on given values."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from onnxdiff.core.blocks import blocks
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.recording.autograd import Differentiate, Gradients, Instruction, Program
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.formats import is_float
from onnxdiff.reference.opaque import bound_opaque

_PERIOD = 100_003  # Drawing is slow, so a large tensor repeats its numbers. A prime period fits no axis.


@dataclass(frozen=True)
class BackwardPass:
    differentiate: Differentiate
    program: Program
    arrays: tuple[np.ndarray, ...]
    """The leaves, and then the upstream gradients."""
    keys: tuple[Hashable, ...]
    """What each leaf is to whoever made the trial."""

    def run(self) -> Gradients:
        return self.differentiate(self.program, self.arrays)

    def widened(self) -> "BackwardPass":
        return replace(self, arrays=tuple(x.astype(np.float64) if is_float(x.dtype) else x for x in self.arrays))

    def dense(self, found: Gradients) -> dict[Hashable, np.ndarray]:
        """The wanted gradients by key, with zeros where none arrived."""
        return {
            key: np.zeros(leaf.shape, leaf.dtype) if gradient is None else gradient
            for key, wanted, gradient, leaf in zip(
                self.keys, self.program.wanted, found.arrays, self.arrays, strict=False
            )
            if wanted
        }

    def bounded(self) -> dict[Hashable, Bounded]:
        """The wanted gradients, each with how far another honest implementation may be from it. This takes 8 runs."""

        def run(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
            trial = replace(self, arrays=tuple(arrays))
            return tuple(trial.dense(trial.run()).values())

        results = bound_opaque(run, [exact(x) for x in self.arrays], [x.dtype.name for x in self.arrays])
        wanted = [key for key, wanted in zip(self.keys, self.program.wanted, strict=True) if wanted]
        return dict(zip(wanted, results, strict=True))


class TrialBuilder:
    """Takes leaves and calls in any order. Each value has a key of the caller's choosing."""

    def __init__(self) -> None:
        self._leaves: dict[Hashable, tuple[np.ndarray, bool]] = {}
        self._calls: list[tuple[int, Sequence[Hashable], Arguments]] = []
        self._results: dict[Hashable, None] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._leaves or key in self._results

    def leaf(self, key: Hashable, array: np.ndarray, *, wanted: bool) -> None:
        self._leaves[key] = np.asarray(array), wanted and is_float(array.dtype)

    def call(self, call: Call, operands: Sequence[Hashable], results: Sequence[Hashable], overrides: Arguments) -> None:
        self._calls.append((call.index, operands, overrides))
        self._results.update(dict.fromkeys(results))

    def build(self, differentiate: Differentiate, ends: Sequence[tuple[Hashable, np.ndarray]]) -> BackwardPass:
        slots = {key: slot for slot, key in enumerate([*self._leaves, *self._results])}
        program = Program(
            tuple(wanted for _, wanted in self._leaves.values()),
            tuple(Instruction(call, tuple(slots[key] for key in keys), changes) for call, keys, changes in self._calls),
            tuple(slots[key] for key, _ in ends),
        )
        arrays = (*(array for array, _ in self._leaves.values()), *(upstream for _, upstream in ends))
        return BackwardPass(differentiate, program, arrays, tuple(self._leaves))


def seeded(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """A dense upstream gradient. The real one can be zero or sparse, and would then hide a fault."""
    size = prod(shape)
    drawn = np.random.default_rng(seed).standard_normal(min(size, _PERIOD), np.float32)
    return np.tile(drawn, size // _PERIOD + 1)[:size].reshape(shape)


def carries_gradient(array: np.ndarray) -> bool:
    """Whether a model's input is one to differentiate by. Whole numbers are a mask or ids, whatever their dtype."""
    return is_float(array.dtype) and not all((x == np.rint(x)).all() for (x,) in blocks(array))


def rms(array: np.ndarray) -> float:
    """Of the finite elements."""
    values = np.asarray(array, np.float64).ravel()
    values = values if np.isfinite(values).all() else values[np.isfinite(values)]
    return float(np.linalg.norm(values) / np.sqrt(max(values.size, 1)))
