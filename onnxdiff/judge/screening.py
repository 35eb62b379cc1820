"""The cheap ways to see that a region agrees: its sides are the same ONNX nodes, or give the same bits."""

import numpy as np

from onnxdiff.core.regions import Edge, Region
from onnxdiff.core.report import SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.match.identity import corresponding_operands, is_plain, same_stored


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

    def same(edge_a: Edge, edge_b: Edge) -> bool:
        source, other = region.a.feeds.get(edge_a), region.b.feeds.get(edge_b)
        if source is not None or other is not None:
            return source is not None and source == other and is_plain(sides, models.regions[source])
        a, b = edge_a[1], edge_b[1]
        return made[a] == b if a in made else same_stored(sides, weights, a, b)

    for a, b in zip(region.a.calls, region.b.calls, strict=True):
        operands = corresponding_operands(sides, a, b)
        if operands is None or not all(same((a.index, x), (b.index, y)) for x, y in operands):
            return False
        made.update(zip(a.outputs, b.outputs, strict=True))
    return made.get(region.a.output) == region.b.output


def _in_runtime(models: ModelPair, region: Region, side: SideName, setup: Setup) -> np.ndarray:
    return region.subgraph(side).program.run(models.sides[side].plain, models.reader(region, side, setup))[0]
