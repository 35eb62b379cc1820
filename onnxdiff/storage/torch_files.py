"""The files of `torch.save`, read and written without torch: a pickle that refers to storages, which lie beside it."""

import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from onnxdiff.core.layout import dense_strides
from onnxdiff.storage.lazy import LazyTensor, read_span
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.pickles import PickledTensor, StandIn, Unpickler

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_NEWER_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_LOCAL_HEADER, _ZIP64_FIELD, _ALIGNMENT = 30, 20, 64
_BLOCK = 1 << 20


class _Storage(StandIn):
    dtype: np.dtype
    path: Path
    offset: int
    size: int
    unchecked: zipfile.ZipInfo | None = None

    def read(self, start: int, size: int) -> np.ndarray:
        """The checksum covers the whole storage, which many tensors may share. The first read checks it."""
        if self.unchecked:
            _check(self.path, self.offset, self.unchecked)
            self.unchecked = None
        return read_span(self.path, self.offset + start, size)


def _check(path: Path, offset: int, member: zipfile.ZipInfo) -> None:
    if not member.CRC:  # torch can be told to write no checksums.
        return
    checksum = 0
    for start in range(0, member.file_size, _BLOCK):
        checksum = zlib.crc32(read_span(path, offset + start, min(_BLOCK, member.file_size - start)).data, checksum)
    if checksum != member.CRC:
        raise Refused(f"it is damaged: the checksum of {member.filename} is wrong. Copy or download it again")


class _Tensor(PickledTensor):
    def lazy(self) -> LazyTensor:
        storage, start, shape, strides, *rest = self.arguments
        if unknown := next((each for each in rest if isinstance(each, type)), None):
            raise Refused(f"a tensor in it has the unknown dtype {unknown.__name__}")
        dtype = np.dtype(next((each for each in rest if isinstance(each, str)), storage.dtype))
        if any(isinstance(each, dict) and (each.get("conj") or each.get("neg")) for each in rest):
            raise Refused("a tensor in it is a conjugated or negated view")
        count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0
        if min((start, *strides)) < 0 or (count and (start + count) * dtype.itemsize > storage.size):
            raise Refused("a tensor in it lies outside its storage")

        def read() -> np.ndarray:
            data = storage.read(start * dtype.itemsize, count * dtype.itemsize)
            return np.ndarray(shape, dtype, data, strides=[step * dtype.itemsize for step in strides])

        return LazyTensor(tuple(shape), dtype, read)


class _Unpickler(Unpickler):
    admitted: ClassVar[Mapping[str, Any]] = {
        **Unpickler.admitted,
        **{f"torch._utils._rebuild_tensor{version}": _Tensor for version in ("", "_v2", "_v3")},
        **{f"torch.{kind}Storage": dtype for dtype, kind in _STORAGES.items()},
        **{f"torch.{dtype}": dtype for dtype in (*_STORAGES, *_NEWER_DTYPES)},
        "torch.storage.UntypedStorage": "uint8",
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The format before torch 1.6 names a layer's class so.
            return pid[1]
        _, dtype, key, _, count, *_ = pid
        if dtype not in _STORAGES:
            raise Refused("a tensor in it has an unknown kind of storage")
        storage = self.storages.setdefault(key, _Storage())
        storage.dtype, storage.path = np.dtype(dtype), self.path
        storage.size = count * storage.dtype.itemsize
        return storage


def load_archive(file: IO[bytes]) -> Any:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise Refused("it is cut short or damaged") from None
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise Refused("it is a zip file that torch.save did not write")

    def seek(name: str) -> int:
        if members[name].compress_type != zipfile.ZIP_STORED:
            raise Refused("it was compressed after it was saved")
        file.seek(members[name].header_offset + _LOCAL_HEADER - 4)
        return file.seek(sum(struct.unpack("<HH", file.read(4))), 1)

    if "byteorder" in members and seek("byteorder") and file.read(3) == b"big":
        raise Refused("it was saved on a big-endian machine")
    unpickler = _Unpickler(file)
    _check(unpickler.path, seek("data.pkl"), members["data.pkl"])
    loaded = unpickler.load()
    for key, storage in unpickler.storages.items():
        if f"data/{key}" not in members or members[f"data/{key}"].file_size < storage.size:
            raise Refused("the data of a tensor is missing from it")
        storage.offset, storage.unchecked = seek(f"data/{key}"), members[f"data/{key}"]
    return loaded


def load_legacy(file: IO[bytes]) -> Any:
    """The format before torch 1.6, after its magic number: two headers, the object, the storages' keys, their data."""
    Unpickler(file).load(), Unpickler(file).load()
    loaded = (unpickler := _Unpickler(file)).load()
    keys, end = Unpickler(file).load(), file.tell()
    for storage in (unpickler.storages[key] for key in keys):
        storage.offset = end + 8
        end = storage.offset + storage.size
    if end > file.seek(0, 2):
        raise Refused("it is cut short")
    return loaded


def write_archive(file: IO[bytes], tensors: Mapping[str, LazyTensor]) -> None:
    entries = (pushed(name) + _pickled(str(n), each) + pickle.SETITEM for n, (name, each) in enumerate(tensors.items()))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + pickle.EMPTY_DICT + b"".join(entries) + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for number, tensor in enumerate(tensors.values()):
            member = zipfile.ZipInfo(f"archive/data/{number}")
            # torch maps the file into memory, so the data must be aligned.
            padding = -(file.tell() + _LOCAL_HEADER + len(member.filename) + 4 + _ZIP64_FIELD) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as data:
                data.writelines(tensor.chunks())


def pushed(value: object) -> bytes:
    """The opcodes that put a plain value on the unpickler's stack."""
    return pickle.dumps(value, 2)[2:-1]


def named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def tupled(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _pickled(key: str, tensor: LazyTensor) -> bytes:
    shape, kind = tensor.shape, _STORAGES.get(tensor.dtype.name)
    storage = named("torch", f"{kind}Storage") if kind else named("torch.storage", "UntypedStorage")
    identity = tupled(pushed("storage"), storage, *map(pushed, (key, "cpu", prod(shape) if kind else tensor.nbytes)))
    strides = dense_strides(shape)
    hooks = named("collections", "OrderedDict") + tupled() + pickle.REDUCE
    dtype = b"" if kind else named("torch", tensor.dtype.name)
    arguments = tupled(identity + pickle.BINPERSID, *map(pushed, (0, shape, strides, False)), hooks, dtype)
    return named("torch._utils", "_rebuild_tensor_v2" if kind else "_rebuild_tensor_v3") + arguments + pickle.REDUCE
