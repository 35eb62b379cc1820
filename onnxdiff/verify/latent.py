"""Find definitions that agree on this input, and differ on wider or narrower values or at other sizes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.claims import Agrees
from onnxdiff.core.draws import is_mask, seeded
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.verify.alignment import AlignedCalls, align_calls
from onnxdiff.verify.changes import OtherValues
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.region_claims import RegionStatus
from onnxdiff.verify.witnesses import RegionWitness

_SCALES = (1.0, 30.0, 1e-3)


@dataclass(frozen=True, eq=False)
class Latent(RegionWitness):
    scale: float | None
    """Of the values that show it. None where another size does."""


def verify_latent(plain: Experiment, agreeing: Sequence[Region]) -> Iterator[RegionStatus]:
    """Try the regions that the sides spell differently. Repeated blocks are tried once."""
    scales: dict[Hashable, float | None] = {}
    for region in agreeing:
        aligned = align_calls(plain.models, region)
        if aligned.only_moves or (aligned.same_spelling and not aligned.differing):
            continue
        key = tuple((call.place.op, repr(call.arguments)) for side in SIDES for call in aligned.calls(side))
        if key not in scales:
            scales[key] = next((scale for scale in _SCALES if attempt(_differs, plain, region, scale)), None)
        if scales[key] or attempt(_differs_at_other_sizes, plain.models, aligned):
            yield region.index, Agrees("this input does not show it", Latent(plain, region, scales[key]))


def _differs(plain: Experiment, region: Region, scale: float) -> bool:
    models, values, drawn = plain.models, dict[int, np.ndarray](), dict[str, np.ndarray]()
    for source in region.sources:
        name, array = models.regions[source].b.output, models.recorded(models.regions[source], "b")
        if array.dtype.kind == "f" and not is_mask(array) and name not in models.graphs["b"].tables:
            normal = (scale * seeded(len(drawn), array.shape)).astype(array.dtype)
            # What a ReLU gave can never be negative, on any input.
            values[source] = drawn.setdefault(name, np.abs(normal) if array.min() == 0 < array.max() else normal)
    # A value that only one side reads is tied to those that the other reads, and cannot be drawn apart from them.
    if any(drawn.keys() - {models.regions[x].b.output for x in region.subgraph(side).feeds.values()} for side in SIDES):
        return False
    experiment = plain.changed(OtherValues(values))
    if not values or experiment.compare(region).agrees:
        return False
    checked = attempt(experiment.by("checked").compare, region)
    return isinstance(checked, Failed) or not checked.agrees  # For a capture, the fragments are all there is.


def _differs_at_other_sizes(models: ModelPair, aligned: AlignedCalls) -> bool:
    """A pooling's `ceil_mode` only matters where the windows do not fit evenly."""
    if not (aligned.same_spelling and len(aligned.call_pairs) == 1):
        return False
    shapes = []
    for side in SIDES:
        evaluator, (call,) = models.sides[side], aligned.calls(side)
        operand = evaluator.capture.tensors[call.inputs[0]] if len(call.inputs) == 1 else None
        if operand is None or operand.ndim < 3:
            return False
        larger = np.pad(operand, [(0, 0)] * 2 + [(0, 1)] * (operand.ndim - 2))
        shapes.append(evaluator.native(call, [larger])[0].shape)
    same_now = len({models.graphs[side].shape(aligned.calls(side)[0].outputs[0]) for side in SIDES}) == 1
    return same_now and shapes[0] != shapes[1]
