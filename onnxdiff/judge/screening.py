"""The cheap ways to see that a region agrees: its sides are the same ONNX nodes, or give the same bits."""

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName
from onnxdiff.core.views import read, unread
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.match.identity import Operands, corresponding_operands, is_plain, same_stored


def is_identical(models: ModelPair, region: Region, setup: Setup) -> bool:
    """False only means that float64 must decide."""
    calls = [(side, call) for side in models.sides for call in region.subgraph(side).calls]
    if not all(models.sides[side].audits[call.index].result == "clean" and not call.random for side, call in calls):
        return False
    if _has_one_form(models, region, setup):
        return True
    try:
        a = _in_runtime(models, region, "a", setup)
        if a.shape != region.layout.shape:
            return False
        if np.array_equal(a, region.layout.to_a(models.recorded(region, "b"))):
            return True
        return np.array_equal(a, region.layout.to_a(_in_runtime(models, region, "b", setup)))
    except NotEvaluable:
        return False


def _has_one_form(models: ModelPair, region: Region, setup: Setup) -> bool:
    """Whether the two sides are the same calls in the same order, on the same operands."""
    sides, weights = (models.sides["a"], models.sides["b"]), models.weights_for(region, "a", setup)
    if len(region.a.calls) != len(region.b.calls) or not is_plain(sides, region):
        return False
    made: dict[str, str] = {}

    def same(a: Call, b: Call, each: Operands) -> bool:
        source, other = region.a.feeds.get((a.index, each.a)), region.b.feeds.get((b.index, each.b))
        if source is None and other is None and each.a not in made:
            return same_stored(sides, weights, each)
        if each.transposed or source != other:
            return False
        return made[each.a] == each.b if source is None else is_plain(sides, models.regions[source])

    for a, b in zip(region.a.calls, region.b.calls, strict=True):
        operands = corresponding_operands(sides, a, b)
        if operands is None or not all(same(a, b, each) for each in operands):
            return False
        made.update(zip(a.outputs, b.outputs, strict=True))
    return made.get(region.a.output) == region.b.output


def _in_runtime(models: ModelPair, region: Region, side: SideName, setup: Setup) -> np.ndarray:
    leaf = models.reader(region, side, setup, unread)
    return read(region.subgraph(side).program.run(models.sides[side].plain, leaf)[0])
