"""Arrays in a file, so that they cost no memory and cross between processes as a path and some offsets."""

import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

from onnxdiff.core.arrays import bytes_of, dtype_name
from onnxdiff.core.views import Held, View, Viewable
from onnxdiff.errors import NotEvaluable, OutOfSpace

_ALIGNMENT = 64
_MOST_RESIDENT = 48 << 20
_SMALL = 1 << 16
_AHEAD = 4 << 20
"""A file is made this much longer than its arrays. Each change of its length costs its readers a new mapping."""
_LEFT_FREE = 64 << 20
_MOST_FETCHED = 256 << 20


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


class _Copies:
    """The held tensors that were read last. Each reading from a GPU or from another process copies a whole one."""

    def __init__(self) -> None:
        self._latest: dict[str, np.ndarray] = {}

    def of(self, name: str, read: Callable[[], np.ndarray]) -> np.ndarray:
        if (array := self._latest.get(name)) is None:
            array, kept = read(), list(self._latest.items())
            while kept and sum(each.nbytes for _, each in kept) + array.nbytes > _MOST_FETCHED:
                del kept[0]
            self._latest = {**dict(kept), name: array}
        return array

    def drop(self) -> None:
        """For when a held tensor may have been written to."""
        self._latest = {}


class StoredTensors(Viewable):
    """Read-only views of a file's arrays, and of those that are `held` in their model. A pickle holds no data."""

    def __init__(self, path: Path, slots: Mapping[str, Slot], held: dict[str, Held] | None = None) -> None:
        self.path = path
        self.slots = slots
        self.held = {} if held is None else held
        self.copies = _Copies()
        self._is_remote = False
        self._mapped: mmap.mmap | bytes = b""
        self._resident = 0

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.held:
            return self._read_held(name)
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
        return name in self.slots or name in self.held

    def __iter__(self) -> Iterator[str]:
        return iter([*self.slots, *self.held])

    def __len__(self) -> int:
        return len(self.slots) + len(self.held)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        held = {name: replace(each, compute=_out_of_reach) for name, each in self.held.items()}
        return StoredTensors, (self.path, dict(self.slots), held)

    def view(self, name: str) -> View:
        return View(self.held.get(name) or self[name])

    def only(self, names: Collection[str]) -> "StoredTensors":
        slots = {name: slot for name, slot in self.slots.items() if name in names}
        part = StoredTensors(self.path, slots, {name: each for name, each in self.held.items() if name in names})
        part.copies = self.copies
        return part

    def reach_through(self, compute: Callable[[str, Callable[[np.ndarray], Any]], Any]) -> None:
        """After unpickling: how to apply a function to a held tensor, in the process that it was left in."""
        self.held = {name: replace(each, compute=partial(compute, name)) for name, each in self.held.items()}
        self._is_remote = True

    def forget(self, names: Collection[str]) -> None:
        """These held tensors have been given other values."""
        for name in self.held.keys() & names:
            self.held[name].results.clear()
        self.copies.drop()

    def _read_held(self, name: str) -> np.ndarray:
        if self._is_remote:
            array = self.copies.of(name, self.view(name).read)
        else:
            array = self.held[name].compute(np.ndarray.view)
        array.flags.writeable = False
        return array


def _out_of_reach(function: Callable[[np.ndarray], Any]) -> Any:
    raise NotEvaluable("this weight is in another process")


class TensorWriter:
    """Appends arrays to a new file. Each can be read from `tensors` as soon as it is added."""

    def __init__(self, path: Path, *, spent: Path | None = None) -> None:
        """`spent` is a file that nobody will read again. Writing over its pages costs far less than new ones."""
        # Truncating a file that is still mapped would crash its readers, while unlinking leaves them their data.
        path.unlink(missing_ok=True)
        if spent and spent.exists():
            spent.rename(path)
        path.touch()
        self._file = path.open("r+b", buffering=0)  # After a full disk, a buffer would fail again on closing.
        weakref.finalize(self, self._file.close)
        self._end = self._length = 0
        self._slots: dict[str, Slot] = {}
        self.tensors = StoredTensors(path.absolute(), self._slots)

    def hold(self, name: str, shape: tuple[int, ...], dtype: str, read: Callable[[], np.ndarray]) -> None:
        """Leave a tensor where it is. It must keep its values, or be added before it changes."""
        copies = self.tensors.copies
        copies.drop()  # A second recorded run gives the same names to other views.
        self.tensors.held[name] = Held(shape, dtype, lambda function: function(copies.of(name, read)), {})

    def add(self, name: str, array: np.ndarray) -> None:
        path, file = self.tensors.path, self._file
        # Stop short of a full disk, which would take other programs down too.
        if array.nbytes > _SMALL and (free := shutil.disk_usage(path.parent).free) < array.nbytes + _LEFT_FREE:
            raise OutOfSpace(path.parent, f"only {free / 2**20:,.0f} MiB are left")
        start = self._end + -self._end % _ALIGNMENT
        try:
            data, self._end = bytes_of(array).data, start
            while data:
                written = os.pwrite(file.fileno(), data, self._end)
                data, self._end = data[written:], self._end + written
            if self._end > self._length:
                self._length = max(self._end + _AHEAD, file.seek(0, os.SEEK_END))
                file.truncate(self._length)
        except OSError as error:
            raise OutOfSpace(path.parent, error.strerror) from error
        self._slots[name] = Slot(start, array.shape, dtype_name(array.dtype))
        self.tensors.held.pop(name, None)
