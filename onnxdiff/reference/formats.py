"""What the floating-point formats can hold."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Value
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.tolerances import PRECISION


def unit_roundoff(name: str) -> float:
    if name not in PRECISION:
        raise NotEvaluable(f"there are no error bounds for {name}")
    return 2.0 ** -PRECISION[name]


def largest(name: str) -> float:
    return float(ml_dtypes.finfo(name).max)


def smallest(name: str) -> float:
    return float(ml_dtypes.finfo(name).smallest_subnormal)


def underflow(name: str) -> float:
    """What a result near zero may lose. Kernels flush subnormal numbers to zero, except those of float16."""
    return smallest(name) if name == "float16" else float(ml_dtypes.finfo(name).smallest_normal)


def round_bits(array: np.ndarray, bits: int) -> np.ndarray:
    """Round to this many significant bits, to nearest, with no limit on the exponent."""
    fraction, exponent = np.frexp(array)
    return np.ldexp(np.rint(fraction * 2.0**bits), exponent - bits)


def truncate_bits(array: np.ndarray, bits: int) -> np.ndarray:
    fraction, exponent = np.frexp(array)
    return np.ldexp(np.trunc(fraction * 2.0**bits), exponent - bits)


def round_to(array: np.ndarray, name: str) -> np.ndarray:
    """The nearest numbers of `tf32` or of a dtype, as float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        if name == "tf32":
            return np.asarray(round_bits(np.asarray(array, np.float64), PRECISION[name]))
        return np.asarray(array).astype(name).astype(np.float64)


def is_short(array: np.ndarray, name: str) -> np.ndarray:
    """Which numbers are like 3 or 0.25: so few bits are set that they are meant exactly, not rounded."""
    bits = min(PRECISION[name], PRECISION["float32"])
    whole = (array == np.rint(array)) & (np.abs(array) <= 2.0**bits)
    return whole | (round_bits(array, bits // 2) == array)


def unit_of(arrays: Iterable[np.ndarray | Value]) -> float:
    """The coarsest unit roundoff, and at least float32's: kernels keep settings such as epsilon in float32."""
    floats = filter(is_float, {x.dtype for x in arrays})
    return max(map(unit_roundoff, {"float32", *(np.dtype(dtype).name for dtype in floats)}))


FORMAT_NAMES = {"tf32": "TF32", "float16": "float16", "bfloat16": "bfloat16"}
