"""Run a scene through the sides' replays, with or without bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.core.program import BackwardPass, Instruction
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reproducers.arrangement import arranged
from onnxdiff.reproducers.scene import Leaf, Scene, ScriptSide, Stored

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Measurement:
    a: np.ndarray
    b: np.ndarray
    """Arranged as in A."""
    own_shape_b: tuple[int, ...]
    tolerance: np.ndarray
    """One number where the shapes differ, and zero for a measurement without bounds."""

    @property
    def comparable(self) -> bool:
        return self.a.shape == self.b.shape

    @property
    def differs(self) -> bool:
        return not within(self.a, self.b, self.tolerance)

    @property
    def gaps(self) -> np.ndarray:
        return gap(exact(self.a).widened().value, exact(self.b).widened().value)


def within(first: np.ndarray, second: np.ndarray, tolerance: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    return deviation(exact(first), Bounded(exact(second).value, np.broadcast_to(tolerance, first.shape))).agrees


def measure(scene: Scene, *, bounded: bool) -> Measurement:
    """Raises `NotEvaluable`. The tolerance is twice the larger bound, since a mended side errs as the other does."""
    a, own_b = (_result(side, scene.arrays, bounded) for side in (scene.a, scene.b))
    b = own_b.rearranged(lambda array: arranged(array, scene.arrangement))
    if not bounded:
        larger = np.zeros(())
    elif a.shape == b.shape:
        larger = np.fmax(a.radius, b.radius)
    else:
        larger = np.array(max(np.max(x.radius, initial=0.0, where=np.isfinite(x.radius)) for x in (a, b)))
    return Measurement(a.value, b.value, own_b.shape, np.asarray(2 * larger))


def leaf_value(leaf: Leaf, arrays: Arrays) -> np.ndarray:
    array = np.asarray(arrays[leaf.array])
    with np.errstate(all="ignore"):
        return arranged(~array if leaf.inverted else array, leaf.arrangement).astype(leaf.dtype, copy=False)


def replayed(scripted: ScriptSide, step: Instruction, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    return scripted.evaluator.native(step.call, operands, step.overrides)


def _result(side: ScriptSide | Stored, arrays: Arrays, bounded: bool) -> Bounded:
    if isinstance(side, Stored):
        return side.result
    evaluator, leaves = side.evaluator, {key: leaf_value(leaf, arrays) for key, leaf in side.leaves.items()}
    if side.backward is None:
        if bounded:
            return side.program.run(partial(evaluator.bounded, method="native"), lambda key: exact(leaves[key]))[0]
        return Bounded(side.program.run(partial(replayed, side), leaves.__getitem__)[0])
    upstream, key = leaf_value(side.backward.upstream, arrays), side.backward.leaf
    request = BackwardPass.of(side.program, leaves.__getitem__, lambda x: side.leaves[x].takes_gradient, [upstream])
    if key not in request.wanted:
        return exact(np.zeros_like(leaves[key]))
    return evaluator.bounded_gradients(request)[key] if bounded else Bounded(evaluator.dense_gradients(request)[key])
