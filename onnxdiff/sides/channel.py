"""Messages between the engine and a worker. The arrays in a message cross in files, and never as pickles.

One that lies in a capture's file is named by its place there. The others go through one file for each direction, which
every message writes over: new pages of a file cost ten times what used ones do.
"""

import io
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxdiff.core.arrays import bytes_of
from onnxdiff.errors import OutOfSpace
from onnxdiff.recording.store import Slot, StoredTensors, whereabouts

Packet = tuple[bytes, Path]

_WORTH_MAPPING = 1 << 16


class _PortablePickler(pickle.Pickler):
    """The other end may be another Python, where a path's class lives in another module."""

    def reducer_override(self, item: Any) -> Any:
        return (_path, (str(item),)) if isinstance(item, Path) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)


class _Packer(_PortablePickler):
    def __init__(self, body: IO[bytes], arrays: IO[bytes]) -> None:
        super().__init__(body)
        self._arrays = arrays

    def persistent_id(self, item: Any) -> Slot | tuple[Path, Slot] | None:
        if not isinstance(item, np.ndarray):
            return None
        if item.nbytes >= _WORTH_MAPPING and (place := whereabouts(item)):
            return place
        slot = Slot(self._arrays.tell(), item.shape, item.dtype.name)
        self._arrays.write(bytes_of(item).data)
        return slot


class _Unpacker(pickle.Unpickler):
    """A class made for each message would keep the mapped files in memory until the next full garbage collection."""

    def __init__(self, body: IO[bytes], arrays: io.BufferedReader) -> None:
        super().__init__(body)
        self._arrays = arrays
        self._slots: dict[str, Slot] = {}
        self._opened: dict[Path, StoredTensors] = {}

    def persistent_load(self, place: Slot | tuple[Path, Slot]) -> np.ndarray:
        if not isinstance(place, Slot):
            path, self._slots[""] = place
            return self._opened.setdefault(path, StoredTensors(path, self._slots))[""]
        array = np.empty(place.shape, place.dtype)
        self._arrays.seek(place.offset)
        self._arrays.readinto(bytes_of(array).data)
        return array


def send(pipe: IO[bytes], message: Any, array_file: Path) -> None:
    """`array_file` is this direction's file, which must exist. The last message must have been unpacked."""
    body = io.BytesIO()
    try:
        with array_file.open("r+b") as file:
            _Packer(body, file).dump(message)
    except OSError as error:
        raise OutOfSpace(array_file.parent, error.strerror) from error
    _PortablePickler(pipe).dump((body.getvalue(), array_file))
    pipe.flush()


def receive(pipe: IO[bytes]) -> Packet | None:
    """The next packet, or None once the other process is gone."""
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def unpack(packet: Packet) -> Any:
    body, array_file = packet
    with array_file.open("rb") as file:
        return _Unpacker(io.BytesIO(body), file).load()
