"""Noise that stands for another honest kernel: other orders of summation, other library functions."""

from math import prod

import ml_dtypes
import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.fragment import MOVERS

EXACT = MOVERS | {
    *("Abs", "Cast", "Ceil", "Clip", "Floor", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin"),
    *("Relu", "Round", "Shape", "Sign", "TopK", "Trilu", "Where"),
}
"""Every kernel gives the same bits for these, and noise on them would break ties that a model may rely on."""

# Standard deviations, in units of roundoff. Each is a few times what honest kernels show.
_OWN = 3.0
_PER_CHANNEL = 2.0  # a folded scale is off by one factor for a whole channel, which no average removes
_SUM = 4.0
_SUM_PER_ROOT_TERM = 0.5
_MEASURED = 2.0
_HALF_RESULT = 0.5  # a 16-bit kernel computes in float32, and only its last rounding can fall the other way
_LOW_BITS = 0xFFF


class Jitter:
    """Draws 2n and 2n + 1 are opposite, so that a value next to a jump crosses it in one of them."""

    def __init__(self, draw: int) -> None:
        self._random = np.random.default_rng(draw // 2)
        self._sign = -1 if draw % 2 else 1

    def of_product(self, result: np.ndarray, spread: np.ndarray, terms: int) -> np.ndarray:
        unit = _unit(np.dtype("float64" if result.dtype == np.float64 else "float32"))
        size = (_SUM + _SUM_PER_ROOT_TERM * terms**0.5) * unit * np.maximum(np.abs(result), spread)
        return _moved(result, size * self._noise(result.shape))

    def of_call(self, result: np.ndarray, measured: float) -> np.ndarray:
        """`measured` is an RMS error that the call is known to have."""
        if not is_float(result.dtype):
            return result
        relative = _OWN * self._noise(result.shape)
        if result.dtype.itemsize == 2:
            relative *= _HALF_RESULT / _OWN
        elif result.ndim > 2:
            relative += _PER_CHANNEL * self._noise((result.shape[1],) + (1,) * (result.ndim - 2))
        offset = relative * _unit(result.dtype) * result
        return _moved(result, offset + _MEASURED * measured * self._noise(result.shape) if measured else offset)

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """Uniform, with a standard deviation of 1."""
        steps = np.frombuffer(self._random.bytes(prod(shape)), np.int8).reshape(shape)
        return (steps + np.float32(0.5)) * np.float32(self._sign * 12**0.5 / 256)


def _unit(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2


def _moved(result: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Numbers like 0, 3 or 0.25 are exact, and stay."""
    rounded = result.view(np.uint32) & _LOW_BITS != 0 if result.dtype == np.float32 else result != np.rint(result)
    return np.where(rounded & np.isfinite(offset), result + offset, result).astype(result.dtype, copy=False)
