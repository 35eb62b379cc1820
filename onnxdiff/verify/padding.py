"""`--where`: find the differences that lie in padding alone, and never reach a position that the mask keeps."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Differs, Status, Unknown, Waived
from onnxdiff.core.draws import perturbed
from onnxdiff.core.graph import Graph
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.verify.experiment import Experiment, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import outcome_of
from onnxdiff.verify.region_claims import RegionClaims
from onnxdiff.verify.witnesses import RegionWitness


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


def with_padding(plain: Experiment, known: RegionClaims, where: Padding | None) -> RegionClaims:
    """With `where`, such differences are waived. Without, their witnesses name the mask, so that a finding can."""
    models, capture = plain.models, plain.models.sides["b"].capture
    inputs = ((name, capture.tensors[value]) for name, value in capture.inputs.items())
    masks = [where] if where else [Padding(name, x != 0) for name, x in inputs if _is_mask(x) and not x.all()]

    def marked(index: int, status: Status) -> Status:
        if not (isinstance(status, Differs) and isinstance(status.witness, RegionWitness)):
            return status
        loose = index in known.measured and known.measured[index].loose
        for padding in masks:
            if attempt(_is_confined, plain, models.regions[index], padding, loose):
                witness = replace(status.witness, padding=padding.name)
                return Waived("--where", witness) if where else Differs(witness)
        return status

    after = known.changed(marked)
    if where is None or after.ignored == known.ignored:
        return after
    # Behind a difference, no gap is proved to be rounding. So what counts of the outputs must be close as it is.
    doubt = Unknown(f"it differs where {where.name} is on, which no region accounts for")
    return after.plus((end.index, doubt) for _, end in models.ends() if _differs_where_kept(models, end, where))


def _differs_where_kept(models: ModelPair, end: Region, where: Padding) -> bool:
    a, b = (models.recorded(end, side) for side in SIDES)
    return a.shape != end.layout.shape or _moved(a, end.layout.to_a(b), where.counted(a.shape), models.parting(end))


def _is_mask(array: np.ndarray) -> bool:
    return array.ndim == 2 and bool(array.any() and np.isin(array, (0, 1)).all())


def _is_confined(plain: Experiment, region: Region, padding: Padding, loose: bool) -> bool:
    models = plain.models
    if not (readings := padding.readings(region.layout.shape)):
        return False
    experiments = [plain.by("bare"), plain]
    if loose:
        experiments.append(plain.by("float64"))
    (a, b), *bounded = ([each.result(region, side) for side in SIDES] for each in experiments)
    if a.shape != region.layout.shape or a.value.size != b.value.size:
        return False
    for kept in readings:
        in_b = region.layout.to_b(kept, b.shape)
        agrees_where_kept = all(outcome_of(models, region, _only(x, kept), _only(y, in_b)).agrees for x, y in bounded)
        if agrees_where_kept and _moved(a.value, region.layout.to_a(b.value), ~kept):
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
    tensors, calls = evaluator.capture.tensors, models.graphs[side].after([start])
    reached = {start, *(value for call in calls for value in call.outputs)}
    ends = [value for value in _watched(models.graphs[side]) if value in reached]
    own = tensors[start]
    if is_float(own.dtype):
        other = perturbed(other, 1 + 4 * rms(real(own)), 0)
    disturbed = np.where(kept, own, other.astype(own.dtype))
    before = Program.of(calls, ends).run(evaluator.plain, tensors.__getitem__)
    after = Program.of(calls, ends).run(evaluator.plain, lambda name: disturbed if name == start else tensors[name])
    return any(x.shape != y.shape or _moved(x, y, padding.counted(x.shape)) for x, y in zip(after, before, strict=True))


def _watched(graph: Graph) -> list[str]:
    """The outputs, and the floats behind those that are labels: an argmax would hide a small change."""
    ends = [(None, value) for value in graph.outputs]
    _, floats = graph.between(ends, lambda edge: is_float(graph.capture.values[edge[1]].dtype))
    return list(dict.fromkeys([*graph.outputs, *(value for _, value in floats)]))


def _moved(a: np.ndarray, b: np.ndarray, among: np.ndarray, tolerance: float = tolerances.VISIBLE) -> bool:
    limit = tolerance * rms(real(b[among])) if is_float(b.dtype) else 0
    return bool((gap(real(a[among]), real(b[among])) > limit).any())
