"""Messages between the engine and a worker. The arrays in a message cross in a memory-mapped file."""

import io
import pickle
import uuid
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxdiff.capture.store import StoredTensors, read_arrays, write_arrays

Packet = tuple[bytes, StoredTensors | None]


class _PortablePickler(pickle.Pickler):
    """The other end may be another Python, where a path's class lives in another module."""

    def reducer_override(self, item: Any) -> Any:
        return (_path, (str(item),)) if isinstance(item, Path) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)


def send(pipe: IO[bytes], message: Any, folder: Path) -> None:
    arrays: list[np.ndarray] = []

    class Pickler(_PortablePickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, np.ndarray):
                return None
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

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> np.ndarray:
            return arrays[position]

    return Unpickler(io.BytesIO(body)).load()
