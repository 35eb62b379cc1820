"""Arrays in a file, so that they cost no memory and cross between processes as a path and some offsets."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

_ALIGNMENT = 64


@dataclass(frozen=True)
class Slot:
    """Where one array lies in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


class StoredTensors(Mapping[str, np.ndarray]):
    """Read-only views of a file's arrays. A pickle holds the path and the slots, and no data."""

    def __init__(self, path: Path, slots: Mapping[str, Slot]) -> None:
        self.path = path
        self.slots = slots
        self._mapped: mmap.mmap | bytes = b""

    def __getitem__(self, name: str) -> np.ndarray:
        slot = self.slots[name]
        dtype, count = np.dtype(slot.dtype), prod(slot.shape)
        if count == 0:
            return np.frombuffer(b"", dtype).reshape(slot.shape)
        if len(self._mapped) < slot.offset + count * dtype.itemsize:
            with self.path.open("rb") as file:
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapped, dtype, count, slot.offset).reshape(slot.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.slots

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __reduce__(self) -> tuple[type, tuple[Path, dict[str, Slot]]]:
        return StoredTensors, (self.path, dict(self.slots))


class TensorWriter:
    """Appends arrays to a new file. Each can be read from `tensors` as soon as it is added."""

    def __init__(self, path: Path) -> None:
        # Truncating a file that is still mapped would crash its readers, while unlinking leaves them their data.
        path.unlink(missing_ok=True)
        path.touch()
        self._slots: dict[str, Slot] = {}
        self.tensors = StoredTensors(path.absolute(), self._slots)

    def add(self, name: str, array: np.ndarray) -> None:
        with self.tensors.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            self._slots[name] = Slot(file.tell(), array.shape, array.dtype.name)
            file.write(_bytes_of(array).data)


def write_arrays(path: Path, arrays: Sequence[np.ndarray]) -> StoredTensors:
    """Write a list of arrays, and give the small picklable handle that `read_arrays` takes."""
    writer = TensorWriter(path)
    for position, array in enumerate(arrays):
        writer.add(str(position), np.asarray(array))
    return writer.tensors


def read_arrays(stored: StoredTensors) -> tuple[np.ndarray, ...]:
    """The arrays in the order they were written, as read-only memory maps."""
    return tuple(stored.values())


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are identical, so that NaN equals itself and 0.0 differs from -0.0."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    word = f"u{min(first.dtype.itemsize, 8)}"
    return bool(np.array_equal(_bytes_of(first).view(word), _bytes_of(second).view(word)))


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements="C").ravel().view(np.uint8)
