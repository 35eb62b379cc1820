"""A tensor whose shape and dtype are known before its values are read or made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

from onnxdiff.core.arrays import bytes_of
from onnxdiff.storage import limits
from onnxdiff.storage.limits import Refused

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    """Nothing is kept, so each call costs the tensor's memory only while its result is held."""

    def __post_init__(self) -> None:
        if not all(isinstance(axis, int) and axis >= 0 for axis in self.shape):
            raise Refused("a tensor in it has no valid shape")
        limits.within(len(self.shape), limits.AXES, "axes in one tensor")

    @staticmethod
    def of(array: np.ndarray) -> "LazyTensor":
        return LazyTensor(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in C order, little-endian. A transposed view is never copied whole."""
        array = np.atleast_1d(self.read())
        assert array.size == prod(self.shape)
        rows = max(_CHUNK_BYTES * len(array) // max(self.nbytes, 1), 1)
        for start in range(0, len(array), rows):
            yield bytes_of(np.asarray(array[start : start + rows], self.dtype.newbyteorder("<"), order="C")).data


def read_span(path: Path, offset: int, size: int) -> np.ndarray:
    data = np.fromfile(path, np.uint8, size, offset=offset)
    if len(data) < size:
        raise Refused("it is cut short")
    return data
