"""The cheap way to see that a region agrees: the same ONNX nodes on the same input give the same bits."""

import numpy as np

from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import Bench, Setup
from onnxdiff.match.regions import Region
from onnxdiff.match.running import run_cone
from onnxdiff.report.model import SideName


def is_identical(bench: Bench, region: Region, setup: Setup) -> bool:
    """False only means that float64 must decide."""
    calls = [(side, call) for side in bench.sides for call in region.cone(side).calls]
    if not all(bench.sides[side].audits[call.index].result == "clean" and not call.random for side, call in calls):
        return False
    try:
        a = _in_runtime(bench, region, "a", setup)
        if a.shape != region.layout.shape:
            return False
        if np.array_equal(a, region.layout.to_a(bench.recorded(region, "b"))):
            return True
        return np.array_equal(a, region.layout.to_a(_in_runtime(bench, region, "b", setup)))
    except NotEvaluable:
        return False


def _in_runtime(bench: Bench, region: Region, side: SideName, setup: Setup) -> np.ndarray:
    weights = bench.weights_for(region, side, setup)
    return run_cone(bench.sides[side], region.cone(side), lambda source: bench.feed(source, side, setup), weights)
