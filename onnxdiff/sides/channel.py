"""Messages between the engine and a worker. The arrays in a message cross in memory-mapped files."""

import io
import pickle
import uuid
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxdiff.capture.store import Slot, StoredTensors, read_arrays, whereabouts, write_arrays

Packet = tuple[bytes, StoredTensors | None]

_WORTH_MAPPING = 1 << 16


class _PortablePickler(pickle.Pickler):
    """The other end may be another Python, where a path's class lives in another module."""

    def reducer_override(self, item: Any) -> Any:
        return (_path, (str(item),)) if isinstance(item, Path) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)


def send(pipe: IO[bytes], message: Any, folder: Path) -> None:
    arrays: list[np.ndarray] = []

    class Pickler(_PortablePickler):
        def persistent_id(self, item: Any) -> int | tuple[Path, Slot] | None:
            if not isinstance(item, np.ndarray):
                return None
            if item.nbytes >= _WORTH_MAPPING and (place := whereabouts(item)):
                return place
            arrays.append(item)
            return len(arrays) - 1

    body = io.BytesIO()
    Pickler(body).dump(message)
    stored = write_arrays(folder / f"message-{uuid.uuid4().hex}", arrays) if arrays else None
    _PortablePickler(pipe).dump((body.getvalue(), stored))
    pipe.flush()


def receive(pipe: IO[bytes]) -> Packet | None:
    """The next packet, or None once the other process is gone."""
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def unpack(packet: Packet) -> Any:
    """The message, with read-only arrays. Their file is deleted, and its space is freed with the last of them."""
    body, stored = packet
    arrays: tuple[np.ndarray, ...] = ()
    if stored is not None:
        arrays = read_arrays(stored)
        stored.path.unlink()

    slots: dict[str, Slot] = {}
    opened = cache(lambda path: StoredTensors(path, slots))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int | tuple[Path, Slot]) -> np.ndarray:
            if isinstance(place, int):
                return arrays[place]
            path, slots[""] = place
            return opened(path)[""]

    return Unpickler(io.BytesIO(body)).load()
