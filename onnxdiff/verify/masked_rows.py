"""Measure whether two attentions differ only in the rows in which every position is masked."""

import re

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import FILL
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.reference import tolerances
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence


def masked_share(models: ModelPair, region: Region, divergence: Divergence) -> float | None:
    """The share of such rows, if no more than that share of the results differ."""
    calls = {side: attending(region, side) for side in SIDES}
    if not all(calls.values()) or not divergence.same_shape:
        return None
    operands = [models.sides[side].capture.tensors[x] for side in SIDES for call in calls[side] for x in call.inputs]
    share = max(map(_fully_masked, operands))
    return share if 0 < divergence.share <= share * (1 + tolerances.PARTED) else None


def attending(region: Region, side: SideName) -> list[Call]:
    return [x for x in region.subgraph(side).calls if re.search("softmax|attention", label(x.place.op))]


def _fully_masked(array: np.ndarray) -> float:
    """The share of rows."""
    if array.ndim < 2 or not array.size or not (array.dtype == bool or is_float(array.dtype)):
        return 0.0
    return float((~array if array.dtype == bool else array < FILL).all(-1).mean())
