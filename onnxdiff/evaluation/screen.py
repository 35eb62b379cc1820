"""A cheap test that spares most calls the float64 evaluation."""

from collections.abc import Sequence

import numpy as np

from onnxdiff.core.arrays import blocks, equal, is_float
from onnxdiff.core.fragment import MOVERS, Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.blocks import run_in_blocks

_SUMS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "AveragePool", "GlobalAveragePool"}
_SIGN_KEEPING = _SUMS | MOVERS | {"Add", "Mul", "ReduceMean", "ReduceSum"}


def screen(
    fragment: Fragment, inputs: Sequence[np.ndarray], native: Sequence[np.ndarray], runtime: Sequence[np.ndarray]
) -> float | None:
    """An estimate of the excess if the native and ONNX Runtime results are plainly within rounding, else None."""
    if [(x.shape, x.dtype) for x in native] != [(x.shape, x.dtype) for x in runtime]:
        return None
    if all(equal(a, b) for a, b in zip(native, runtime, strict=True)):
        return 0.0
    if not all(x.dtype in (np.float32, np.float64) for x in native):
        return None
    sizes = _summed_sizes(fragment, inputs) or runtime
    with np.errstate(all="ignore"):
        units = np.max([_units_apart(*triple) for triple in zip(native, runtime, sizes, strict=True)])
    return float(units) / tolerances.DOT if units <= tolerances.SCREEN else None


def _units_apart(a: np.ndarray, b: np.ndarray, size: np.ndarray) -> float:
    worst = np.float64(0)
    for x, y, signed in blocks(a, b, size):
        distance, scale = np.abs(x - y), np.abs(signed)
        if not np.isfinite(scale.max()) or np.isnan(distance.max()):
            return np.inf
        # 0 / 0 is the one NaN that can arise here, and it is agreement.
        worst = np.fmax(worst, np.fmax.reduce(np.divide(distance, scale, out=distance)))
    return float(worst) / formats.unit_roundoff(a.dtype.name)


def _summed_sizes(fragment: Fragment, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """|W|·|x| and its like, from a run on absolute values. Empty unless the fragment is one sum of products."""
    nodes = fragment.model.graph.node
    if not _SIGN_KEEPING.issuperset(fragment.op_types) or sum(op in _SUMS for op in fragment.op_types) > 1:
        return ()
    if any(attribute.name == "training_mode" and attribute.i for node in nodes for attribute in node.attribute):
        return ()
    subtracted = {node.input[3] for node in nodes if node.op_type == "BatchNormalization"}

    def magnitude(position: int, x: np.ndarray) -> np.ndarray:
        if not is_float(x.dtype):
            return x
        return -np.abs(x) if fragment.model.graph.input[position].name in subtracted else np.abs(x)

    try:
        return run_in_blocks(fragment, inputs, change=magnitude)
    except NotEvaluable:
        return ()
