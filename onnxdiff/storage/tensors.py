"""Safetensors files. The library would hold every array in memory, so this streams and maps them."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import bytes_of
from onnxdiff.core.capture import Value
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.store import Slot, StoredTensors
from onnxdiff.storage import limits
from onnxdiff.storage.lazy import LazyTensor, read_span
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.paddle_bfloat16 import holds_bfloat16
from onnxdiff.storage.schema import TENSORS

_PREFIX = "value/"
_CODES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "F32",
    "complex128": "F64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items() if not dtype.startswith("complex")}
_DTYPES |= {"C64": "complex64", "F8_E8M0": "float8_e8m0fnu"}
_METADATA = "__metadata__"


def byte_size(value: Value) -> int:
    return value.size * np.dtype(value.dtype).itemsize


def chunks(values: Mapping[str, Value], tensors: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The bytes of a capture's file, which holds a complex number as two real ones."""

    def lazy(value: Value) -> LazyTensor:
        if value.dtype not in _CODES:
            raise OnnxdiffError(f"A capture cannot hold {value.dtype} tensors. Compare this model live instead.")
        if not value.dtype.startswith("complex"):
            return LazyTensor(value.shape, np.dtype(value.dtype), lambda: tensors[value.name])
        part = np.finfo(value.dtype).dtype
        return LazyTensor((*value.shape, 2), part, lambda: bytes_of(tensors[value.name]).view(part))

    ordered = sorted(values.values(), key=lambda value: -np.dtype(value.dtype).itemsize)
    return streamed({_PREFIX + value.name: lazy(value) for value in ordered}, {})


def streamed(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """A file's bytes. The format allows no padding, so the widest elements come first and all stay aligned."""
    ordered = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {_METADATA: metadata} if metadata else {}
    codes, end = {dtype: code for code, dtype in _DTYPES.items()}, 0
    for name in ordered:
        tensor = tensors[name]
        if tensor.dtype.name not in codes:
            raise OnnxdiffError(f"A .safetensors file cannot hold {name}, which is {tensor.dtype}.")
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode("ascii")
    text += b" " * (-(8 + len(text)) % 64)
    yield len(text).to_bytes(8, "little") + text
    for name in ordered:
        yield from tensors[name].chunks()


def lazy_tensors(path: Path) -> dict[str, LazyTensor]:
    """The tensors of any safetensors file."""
    (length, header), size = _header(path), path.stat().st_size

    def lazy(name: str, code: str, shape: tuple[int, ...], start: int, end: int) -> LazyTensor:
        if code not in _DTYPES:
            raise Refused(f"its tensor {name} has the unknown dtype {code}")
        dtype = np.dtype(_DTYPES[code])
        tensor = LazyTensor(
            shape, dtype, lambda: read_span(path, 8 + length + start, end - start).view(dtype).reshape(shape)
        )
        if not 0 <= start == end - tensor.nbytes or 8 + length + end > size:
            raise Refused(f"it is cut short or damaged, and does not hold all of {name}")
        return tensor

    def tensors(uint16: str) -> dict[str, LazyTensor]:
        return {
            name: lazy(name, uint16 if x["dtype"] == "U16" else x["dtype"], tuple(x["shape"]), *x["data_offsets"])
            for name, x in header.items()
            if name != _METADATA
        }

    # PaddleNLP and PaddleFormers save through NumPy, in which Paddle spells bfloat16 as uint16.
    if (header.get(_METADATA) or {}).get("format") in ("np", "pd"):
        return tensors("BF16")
    # One answer serves the whole file, since a bias of zeros does not show what it is.
    plain = tensors("U16")
    largest = max((x for x in plain.values() if x.dtype == np.uint16), key=lambda x: x.nbytes, default=None)
    return tensors("BF16") if largest and holds_bfloat16(largest.read()) else plain


def _header(path: Path) -> tuple[int, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        limits.within(length, limits.JSON_BYTES, f"bytes of header in {path.name}")
        try:
            return length, json.loads(file.read(length))
        except (ValueError, RecursionError):
            raise Refused(f"{path.name} has no safetensors header") from None


def mapped(path: Path, values: Mapping[str, Value]) -> StoredTensors:
    (length, header), size = _header(path), path.stat().st_size
    slots, spans = {}, []
    for name, value in values.items():
        if value.dtype not in _CODES:
            raise Refused(f"the value {name} has the unknown dtype {value.dtype}")
        limits.within(prod(max(axis, 1) for axis in value.shape), limits.ELEMENTS, f"elements in the value {name}")
        expected = _described(value)
        match header.get(_PREFIX + name) if isinstance(header, dict) else None:
            case {"dtype": dtype, "shape": shape, "data_offsets": [int(start), int(end)]} if (
                {"dtype": dtype, "shape": shape} == expected
                and 0 <= start == end - byte_size(value)
                and 8 + length + end <= size
            ):
                slots[name] = Slot(8 + length + start, value.shape, value.dtype)
                spans.append((start, end))
            case _:
                raise Refused(f"{TENSORS} does not hold the value {name} as {value.dtype} {list(value.shape)}")
    # Shared bytes would let a small file stand for any amount of work.
    if sum(end - start for start, end in spans) > size:
        raise Refused(f"the tensors in {TENSORS} overlap")
    return StoredTensors(path.absolute(), slots)


def _described(value: Value) -> dict[str, object]:
    parts = [2] if value.dtype.startswith("complex") else []
    return {"dtype": _CODES[value.dtype], "shape": [*value.shape, *parts]}
