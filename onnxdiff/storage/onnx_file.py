"""Read an `.onnx` file, and no other file but external data inside its folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage import limits, untrusted
from onnxdiff.storage.limits import Refused

STAND_IN_DOMAIN = "onnxdiff"


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    """With its functions inlined, and without what `stored` has."""
    stored: dict[str, np.ndarray]
    """Initializers, and the tensors of `Constant` nodes."""


def read_onnx(path: Path) -> OnnxFile:
    with _refusing(path):
        return _split(_inlined(_parsed(path)), path.parent.resolve())


def data_files(path: Path) -> set[Path]:
    """The files that it names for its external data. None for a file that cannot be read."""
    with suppress(OnnxdiffError), _refusing(path):
        entries = (entry for tensor in untrusted.external_tensors(_parsed(path)) for entry in tensor.external_data)
        return {path.parent / entry.value for entry in entries if entry.key == "location"}
    return set()


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (Refused, OSError, TypeError, LookupError, *untrusted.ONNX_ERRORS) as error:
        cause = f"it is malformed ({error!r})" if isinstance(error, TypeError | LookupError) else error
        raise OnnxdiffError(f"Cannot read {path}: {cause}. Check the file, or export the model again.") from None


def _parsed(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise Refused("there is no such file")
    limits.within(path.stat().st_size, limits.ONNX_FILE_BYTES, "bytes")
    return untrusted.parsed(path.read_bytes())


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The stand-ins of a graph that onnxdiff saved stay whole: they only repeat recorded values."""
    for index in reversed(range(len(model.functions))):
        if model.functions[index].domain == STAND_IN_DOMAIN:
            del model.functions[index]
    return protos.inlined(model)


def _split(model: onnx.ModelProto, folder: Path) -> OnnxFile:
    graph = model.graph
    if graph.sparse_initializer:
        raise Refused("it has sparse initializers")
    stored = {tensor.name: _array(tensor, folder) for tensor in graph.initializer}
    del graph.initializer[:]
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[node.output[0]] = _array(node.attribute[0].t, folder)
            del graph.node[index]
    for tensor in untrusted.external_tensors(model):
        tensor.CopyFrom(protos.to_tensor(_array(tensor, folder), tensor.name))
    if texts := [name for name, array in stored.items() if array.dtype.kind in "OSU"]:
        raise Refused(f"its tensor {texts[0]} holds text, and only numbers can be compared")
    return OnnxFile(model, stored)


def _array(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if not tensor.external_data and tensor.data_location == tensor.DEFAULT:
        return protos.to_array(tensor)
    where = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = where.get("location", ""), int(where.get("offset", 0))
    path = (folder / location).resolve()
    if not path.is_relative_to(folder):
        raise Refused(f"the data of {tensor.name} is in {location}, and nothing outside the model's folder is read")
    if not path.is_file():
        raise Refused(f"its data file {location} is missing")
    dtype, shape = protos.numpy_type(tensor.data_type), tuple(tensor.dims)
    if dtype.hasobject or not 0 <= offset <= path.stat().st_size - prod(shape) * dtype.itemsize:
        raise Refused(f"its data file {location} does not hold all of {tensor.name}")
    if not prod(shape):
        return np.zeros(shape, dtype)
    # Each map holds a file descriptor, and a model can have thousands of tensors.
    return np.fromfile(path, np.uint8, prod(shape) * dtype.itemsize, offset=offset).view(dtype).reshape(shape)
