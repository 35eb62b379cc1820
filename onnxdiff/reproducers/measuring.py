"""Run an experiment through the sides' replays, with or without bounds."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.backward import TrialBuilder
from onnxdiff.reference.bounded import Bounded, exact, gap
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.opaque import bound_opaque
from onnxdiff.reproducers.arrangement import arranged
from onnxdiff.reproducers.experiment import Backward, Experiment, Leaf, ScriptSide, Step, Stored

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


def measure(experiment: Experiment, *, bounded: bool) -> Measurement:
    """Raises `NotEvaluable`. The tolerance is twice the larger bound, since a mended side errs as the other does."""
    a, own_b = (_result(side, experiment.arrays, bounded) for side in (experiment.a, experiment.b))
    b = own_b.rearranged(lambda array: arranged(array, experiment.arrangement))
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


def replayed(scripted: ScriptSide, step: Step, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    assert scripted.side.replay is not None
    results = scripted.side.replay(step.call.index, operands, step.overrides, contiguous=scripted.contiguous)
    if len(results) != len(step.call.outputs):
        raise NotEvaluable(f"{step.call.place.op} gives another number of results on these inputs")
    return results


def _result(side: ScriptSide | Stored, arrays: Arrays, bounded: bool) -> Bounded:
    if isinstance(side, Stored):
        return side.result
    if side.backward:
        return _gradient(side, side.backward, arrays, bounded)
    values: dict[Hashable, Bounded] = {key: Bounded(leaf_value(leaf, arrays)) for key, leaf in side.leaves.items()}
    for step in side.steps:
        operands = [values[key] for key in step.operands]
        if bounded:
            results = _bounded_step(side, step, [exact(x.value) if x.error is None else x for x in operands])
        else:
            results = [Bounded(array) for array in replayed(side, step, [x.value for x in operands])]
        values.update(zip(step.call.outputs, results, strict=True))
    return values[side.output]


def _bounded_step(scripted: ScriptSide, step: Step, operands: list[Bounded]) -> Sequence[Bounded]:
    """Native results, with the fragment's bounds where it still describes the call, and else with measured ones."""
    side, call = scripted.side, step.call
    if not step.overrides and (fragment := side.fragment_for(call, operands)):
        try:
            expected = evaluate(fragment, operands, native=True)
        except NotEvaluable:
            pass
        else:
            results = replayed(scripted, step, side.in_own_types(call, [x.value for x in operands]))
            return [replace(exact(got), error=bound.error) for got, bound in zip(results, expected, strict=True)]
    dtypes = [side.capture.values[name].dtype for name in call.inputs]
    return bound_opaque(lambda arrays: replayed(scripted, step, arrays), operands, dtypes)


def _gradient(scripted: ScriptSide, backward: Backward, arrays: Arrays, bounded: bool) -> Bounded:
    assert backward.differentiate is not None
    builder = TrialBuilder()
    for key, leaf in scripted.leaves.items():
        builder.leaf(key, leaf_value(leaf, arrays), wanted=leaf.takes_gradient)
    for step in scripted.steps:
        builder.call(step.call, step.operands, step.call.outputs, step.overrides)
    trial = builder.build(backward.differentiate, [(scripted.output, leaf_value(backward.upstream, arrays))])
    leaf = scripted.leaves[backward.leaf]
    if not leaf.takes_gradient:
        return exact(np.zeros_like(leaf_value(leaf, arrays)))
    return trial.bounded()[backward.leaf] if bounded else Bounded(trial.dense(trial.run())[backward.leaf])
