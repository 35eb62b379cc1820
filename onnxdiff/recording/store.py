"""Arrays in a file, so that they cost no memory and cross between processes as a path and some offsets."""

import mmap
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

from onnxdiff.core.arrays import bytes_of
from onnxdiff.errors import OutOfSpace

_ALIGNMENT = 64
_MOST_RESIDENT = 48 << 20
_SMALL = 1 << 16
_LEFT_FREE = 64 << 20


@dataclass(frozen=True)
class Slot:
    """Where one array lies in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


class _Mapping(mmap.mmap):
    path: Path
    address: int


def whereabouts(array: np.ndarray) -> tuple[Path, Slot] | None:
    """For a contiguous view of a stored array, its place in that file. Another process can read it there."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not (isinstance(owner, _Mapping) and array.flags.c_contiguous and array.size and owner.path.exists()):
        return None
    return owner.path, Slot(array.ctypes.data - owner.address, array.shape, array.dtype.name)


class StoredTensors(Mapping[str, np.ndarray]):
    """Read-only views of a file's arrays. A pickle holds the path and the slots, and no data."""

    def __init__(self, path: Path, slots: Mapping[str, Slot]) -> None:
        self.path = path
        self.slots = slots
        self._mapped: mmap.mmap | bytes = b""
        self._resident = 0

    def __getitem__(self, name: str) -> np.ndarray:
        slot = self.slots[name]
        dtype, count = np.dtype(slot.dtype), prod(slot.shape)
        if count == 0:
            return np.frombuffer(b"", dtype).reshape(slot.shape)
        mapped, size = self._mapped, count * dtype.itemsize
        if len(mapped) < slot.offset + size:
            with self.path.open("rb") as file:
                mapped = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped.address = self.path, np.frombuffer(mapped, np.uint8).ctypes.data
            self._mapped, self._resident = mapped, 0
        elif self._resident > _MOST_RESIDENT and isinstance(mapped, mmap.mmap):
            # Pages that were read stay in the process until it gives them back. A later read maps them again.
            mapped.madvise(mmap.MADV_DONTNEED)
            self._resident = 0
        self._resident += size
        return np.frombuffer(mapped, dtype, count, slot.offset).reshape(slot.shape)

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

    def __init__(self, path: Path, *, spent: Path | None = None) -> None:
        """`spent` is a file that nobody will read again. Writing over its pages costs far less than new ones."""
        # Truncating a file that is still mapped would crash its readers, while unlinking leaves them their data.
        path.unlink(missing_ok=True)
        if spent and spent.exists():
            spent.rename(path)
        path.touch()
        self._end = 0
        self._slots: dict[str, Slot] = {}
        self.tensors = StoredTensors(path.absolute(), self._slots)

    def add(self, name: str, array: np.ndarray) -> None:
        folder = self.tensors.path.parent
        # Stop short of a full disk, which would take other programs down too.
        if array.nbytes > _SMALL and (free := shutil.disk_usage(folder).free) < array.nbytes + _LEFT_FREE:
            raise OutOfSpace(folder, f"only {free / 2**20:,.0f} MiB are left")
        try:
            with self.tensors.path.open("r+b") as file:
                self._slots[name] = Slot(file.seek(self._end + -self._end % _ALIGNMENT), array.shape, array.dtype.name)
                file.write(bytes_of(array).data)
                self._end = file.tell()
        except OSError as error:
            raise OutOfSpace(folder, error.strerror) from error
