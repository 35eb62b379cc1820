"""A capture's safetensors file. The library would hold every array in memory, so this streams and maps it."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Value
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.store import Slot, StoredTensors
from onnxdiff.storage import limits
from onnxdiff.storage.limits import Refused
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


def byte_size(value: Value) -> int:
    return value.size * np.dtype(value.dtype).itemsize


def chunks(values: Mapping[str, Value], tensors: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The file's bytes. The format allows no padding, so the widest elements come first and all stay aligned."""
    ordered = sorted(values.values(), key=lambda value: -np.dtype(value.dtype).itemsize)
    header, offset = {}, 0
    for value in ordered:
        if value.dtype not in _CODES:
            raise OnnxdiffError(f"A capture cannot hold {value.dtype} tensors. Compare this model live instead.")
        header[_PREFIX + value.name] = {**_described(value), "data_offsets": [offset, offset + byte_size(value)]}
        offset += byte_size(value)
    text = json.dumps(header).encode("ascii")
    text += b" " * (-(8 + len(text)) % 64)
    yield len(text).to_bytes(8, "little") + text
    for value in ordered:
        little_endian = np.dtype(value.dtype).newbyteorder("<")
        yield np.require(tensors[value.name], little_endian, "C").reshape(-1).view(np.uint8).data


def mapped(path: Path, values: Mapping[str, Value]) -> StoredTensors:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        limits.within(length, limits.JSON_BYTES, f"bytes of header in {TENSORS}")
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError):
            raise Refused(f"{TENSORS} has no safetensors header") from None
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
