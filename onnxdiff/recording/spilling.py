"""Move a model's large weights into a mapped file, so that the other model can have their memory."""

import ctypes
import mmap
import shutil
from collections import Counter
from contextlib import suppress
from math import prod
from pathlib import Path

import numpy as np
import psutil

from onnxdiff.core.arrays import bytes_of
from onnxdiff.core.converter import Converter, Model, Traits
from onnxdiff.core.layout import dense_strides
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.in_place import large_weights, size_in_bytes
from onnxdiff.recording.snapshot import attribute_tensors

_LEFT_FREE = 256 << 20


class SpilledWeights:
    """The model runs as before. The system reads a weight from the file when a call needs it."""

    def __init__(self, converter: Converter, model: Model, path: Path) -> None:
        parameters = dict(converter.parameters(model))
        everything = parameters | attribute_tensors(converter, model, parameters)
        users = Counter(converter.traits(tensor).storage for tensor in everything.values())
        movable = [
            (tensor, traits)
            for tensor in large_weights(converter, model).values()
            # Another view of a weight would be left with the old memory.
            if (traits := converter.traits(tensor)).device == "cpu" and users[traits.storage] == 1 and _is_dense(traits)
        ]
        sizes = [size_in_bytes(traits) + -size_in_bytes(traits) % mmap.PAGESIZE for _, traits in movable]
        _check_room(path.parent, sum(sizes))
        with path.open("w+b", buffering=0) as file:
            file.truncate(sum(sizes) or 1)
            self._mapped, offset = mmap.mmap(file.fileno(), 0), 0
            for (tensor, traits), size in zip(movable, sizes, strict=True):
                file.seek(offset)
                bytes_of(converter.to_array(tensor)).tofile(file)
                array = np.frombuffer(self._mapped, traits.dtype, prod(traits.shape), offset)
                converter.share(tensor, array.reshape(traits.shape))
                offset += size
        with suppress(AttributeError):  # Only glibc has it, and only glibc holds on to that much freed memory.
            ctypes.CDLL(None).malloc_trim(0)

    def release(self) -> None:
        """Give up the pages that were read."""
        self._mapped.madvise(mmap.MADV_DONTNEED)


def _is_dense(traits: Traits) -> bool:
    return traits.strides == dense_strides(traits.shape)


def _check_room(folder: Path, size: int) -> None:
    mounts = (each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint))
    free = shutil.disk_usage(folder).free
    if size and max(mounts, key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs"):
        problem = "is itself in memory"
    elif size and free < size + _LEFT_FREE:
        problem = f"has {free / 2**30:.1f} GiB free"
    else:
        return
    raise OnnxdiffError(
        f"To run one model at a time, {size / 2**30:.1f} GiB of weights must wait in {folder.parent}, which {problem}. "
        "Point TMPDIR at a disk with room."
    )
