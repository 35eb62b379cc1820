"""How far rounding may move a call's result, judged from the tensors alone."""

from collections.abc import Sequence

import numpy as np

from onnxdiff.reference import allowances, formats
from onnxdiff.reference.arithmetic import Arithmetic
from onnxdiff.reference.bounded import is_float
from onnxdiff.reference.sampling import is_flat, typical_size


def leeway(result: np.ndarray, operands: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The bound of an opaque call, less the part that replays measure: an unsteady call would widen its own bound."""
    if not (is_float(result.dtype) or result.dtype.kind == "c") or not result.size:
        return np.zeros(result.shape)
    arithmetic = Arithmetic(result.real.dtype.name, native=True)
    floats = [operand for operand in operands if is_float(operand.dtype)]
    terms = max([1.0, *(operand.size / result.size for operand in floats)])
    relative = arithmetic.units(allowances.OPAQUE + allowances.RANDOM_WALK * np.sqrt(terms))
    if any(is_flat(operand, terms * arithmetic.sum_unit) for operand in floats):
        relative += allowances.DRIFT * terms * arithmetic.sum_unit
    size = np.abs(result).astype(np.float64)
    size = np.where(np.isfinite(size), size, 0.0)
    return np.asarray(relative * (size + typical_size(size)) + formats.underflow(arithmetic.dtype) * (size > 0))
