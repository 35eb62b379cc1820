"""The cheap ways to see that a region agrees: its sides are the same ONNX nodes, or give the same bits."""

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName
from onnxdiff.core.views import read, unread
from onnxdiff.match.identity import Operands, corresponding_operands, is_plain, same_stored
from onnxdiff.verify.experiment import Experiment


def is_identical(experiment: Experiment, region: Region) -> bool:
    """False only means that float64 must decide."""
    models = experiment.models
    calls = [(side, call) for side in models.sides for call in region.subgraph(side).calls]
    if not all(models.sides[side].audits[call.index].result == "clean" and not call.random for side, call in calls):
        return False
    if _has_one_form(experiment, region):
        return True
    a = _in_runtime(experiment, region, "a")
    if a.shape != region.layout.shape:
        return False
    if np.array_equal(a, region.layout.to_a(models.recorded(region, "b"))):
        return True
    return np.array_equal(a, region.layout.to_a(_in_runtime(experiment, region, "b")))


def _has_one_form(experiment: Experiment, region: Region) -> bool:
    """Whether the two sides are the same calls in the same order, on the same operands."""
    models = experiment.models
    sides, weights = (models.sides["a"], models.sides["b"]), experiment.transferred(region, "a")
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


def _in_runtime(experiment: Experiment, region: Region, side: SideName) -> np.ndarray:
    leaf = experiment.reader(region, side, unread)
    return read(region.subgraph(side).program.run(experiment.models.sides[side].plain, leaf)[0])
