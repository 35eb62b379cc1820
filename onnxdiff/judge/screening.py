"""The cheap way to see that a region agrees: the same ONNX nodes on the same input give the same bits."""

import numpy as np

from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import Bench, Setup
from onnxdiff.match.regions import Region
from onnxdiff.reference.evaluate import move
from onnxdiff.reference.runtime import run_fragment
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
    cone, audited = region.cone(side), bench.sides[side]
    known = dict(bench.weights_for(region, side, setup))

    def read(reader: int | None, value: str) -> np.ndarray:
        if (source := cone.feeds.get((reader, value))) is not None:
            return bench.feed(source, side, setup)
        return known[value] if value in known else audited.capture.tensors[value]

    for call in cone.calls:
        assert call.fragment is not None
        inputs = audited.in_own_types(call, [read(call.index, value) for value in call.inputs])
        run = move if call.fragment.moves_only else run_fragment
        known.update(zip(call.outputs, run(call.fragment, inputs), strict=True))
    return read(None, cone.output)
