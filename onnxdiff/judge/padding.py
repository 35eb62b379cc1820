"""`--where`: find the differences that lie in padding alone, and never reach a position that the mask keeps."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import listed
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.judge.states import RegionStates
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded


@dataclass(frozen=True)
class Padding:
    name: str
    """The mask's, among the inputs."""
    kept: np.ndarray
    """Booleans, as [batch, positions]."""

    def readings(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The kept elements of a value, for each axis that may be its positions."""
        batch, length = self.kept.shape
        forms = [
            [batch if axis == 0 else length if axis == along else 1 for axis in range(len(shape))]
            for along in range(1, len(shape))
            if shape[0] == batch and shape[along] == length
        ]
        return [np.broadcast_to(self.kept.reshape(form), shape) for form in forms]

    def counted(self, shape: tuple[int, ...]) -> np.ndarray:
        """The elements of an output that count. Where the positions' axis is in doubt, those of every reading do."""
        readings = self.readings(shape)
        return np.logical_or.reduce(readings[: 1 if len(shape) <= 3 else None]) if readings else np.ones(shape, bool)


def named_padding(capture: Capture, name: str) -> Padding:
    if name not in capture.inputs:
        raise OnnxdiffError(f"--where {name} names no input. The inputs are {listed([*capture.inputs], 12)}.")
    if not _is_mask(array := capture.tensors[capture.inputs[name]]):
        raise OnnxdiffError(f"--where {name} is no mask. It must be [batch, positions], of ones and zeros, with a one.")
    return Padding(name, array != 0)


def settle_padding(models: ModelPair, states: RegionStates, setup: Setup, where: Padding | None) -> list[Finding]:
    """With `where`, such faults become the notes that this gives. Without, they name the flag."""
    capture, notes = models.sides["b"].capture, []
    inputs = ((name, capture.tensors[value]) for name, value in capture.inputs.items())
    masks = [where] if where else [Padding(name, x != 0) for name, x in inputs if _is_mask(x) and not x.all()]
    for index, finding in list(states.faults.items()):
        region, loose = models.regions[index], index in states.loose
        if (padding := next((x for x in masks if _is_confined(models, region, setup, x, loose)), None)) is None:
            continue
        said = f"{finding.message} It lies only where the input {padding.name} is 0, and reaches no other position."
        if where:
            notes.append(replace(states.faults.pop(index), message=said, fix=None, verified=False))
            states.ignored.add(index)
        else:
            states.faults[index] = replace(finding, message=f"{said} To leave it out, pass --where {padding.name}.")
    # Behind a difference, no gap is proved to be rounding. So what counts of the outputs must be close as it is.
    for _, end in models.ends() if where and notes else ():
        assert where is not None
        a, b = (models.recorded(end, side) for side in SIDES)
        if a.shape != end.layout.shape or _moved(a, end.layout.to_a(b), where.counted(a.shape), models.parting(end)):
            states.doubts[end.index] = f"it differs where {where.name} is on, which no region accounts for"
    return notes


def _is_mask(array: np.ndarray) -> bool:
    return array.ndim == 2 and bool(array.any() and np.isin(array, (0, 1)).all())


def _is_confined(models: ModelPair, region: Region, setup: Setup, padding: Padding, loose: bool) -> bool:
    if not (readings := padding.readings(region.layout.shape)):
        return False
    with suppress(NotEvaluable):
        setups = [replace(setup, values="bare"), setup, *([replace(setup, values="float64")] if loose else [])]
        (a, b), *bounded = ([models.result(region, side, each) for side in SIDES] for each in setups)
        if a.shape != region.layout.shape or a.value.size != b.value.size:
            return False
        for kept in readings:
            in_b = region.layout.to_b(kept, b.shape)
            if _moved(a.value, region.layout.to_a(b.value), ~kept) and all(
                models.outcome(region, _only(x, kept), _only(y, in_b)).agrees for x, y in bounded
            ):
                others = region.layout.to_a(b.value), region.layout.to_b(a.value, b.shape)
                return not any(map(partial(_spreads, models, region, padding), SIDES, (kept, in_b), others))
    return False


def _only(result: Bounded, kept: np.ndarray) -> Bounded:
    return result.rearranged(lambda array: np.where(kept, array, np.zeros_like(array)))


def _spreads(
    models: ModelPair, region: Region, padding: Padding, side: SideName, kept: np.ndarray, other: np.ndarray
) -> bool:
    """Whether this side's outputs move where they count, once the region's padding holds other values."""
    evaluator, start = models.sides[side], region.subgraph(side).output
    tensors, reached, calls = evaluator.capture.tensors, {start}, []
    for call in models.graphs[side].calls:
        if not reached.isdisjoint(call.inputs):
            calls.append(call)
            reached.update(call.outputs)
    ends = [x for x in dict.fromkeys(_watched(models, side)) if x in reached]
    own = tensors[start]
    noise = np.random.default_rng(0).standard_normal(own.shape) * (1 + 4 * rms(real(own))) if is_float(own.dtype) else 0
    disturbed = np.where(kept, own, np.asarray(other + noise).astype(own.dtype))
    before = Program.of(calls, ends).run(evaluator.plain, tensors.__getitem__)
    after = Program.of(calls, ends).run(evaluator.plain, lambda name: disturbed if name == start else tensors[name])
    return any(x.shape != y.shape or _moved(x, y, padding.counted(x.shape)) for x, y in zip(after, before, strict=True))


def _watched(models: ModelPair, side: SideName) -> Iterator[str]:
    """The outputs, and the floats behind those that are labels: an argmax would hide a small change."""
    graph = models.graphs[side]
    waiting, seen = list(graph.outputs), set()
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            if value in graph.outputs or is_float(graph.capture.values[value].dtype):
                yield value
            if not is_float(graph.capture.values[value].dtype) and value in graph.producer:
                waiting.extend(graph.producer[value].inputs)


def _moved(a: np.ndarray, b: np.ndarray, among: np.ndarray, tolerance: float = tolerances.VISIBLE) -> bool:
    limit = tolerance * rms(real(b[among])) if is_float(b.dtype) else 0
    return bool((gap(real(a[among]), real(b[among])) > limit).any())
