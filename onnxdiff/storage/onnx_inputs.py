"""Give a model's arguments to an ONNX graph's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.core.arrays import is_float
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.onnx_file import OnnxFile


def fed(file: OnnxFile, inputs: Inputs, path: Path) -> dict[str, tuple[str, np.ndarray]]:
    """For each argument's path, the graph input and its array. Keywords go by name, and the rest in order."""
    free = {value.name: value for value in file.model.graph.input if value.name not in file.stored}
    given = {key: leaf for key, leaf in (*leaves(inputs.args), *leaves(inputs.kwargs)) if isinstance(leaf, np.ndarray)}
    if len(given) != len(free):
        wanted = ", ".join(f"{name} {_dims(value)}" for name, value in free.items()) or "no input"
        raise OnnxdiffError(f"{path} takes {wanted}, and was given {inputs}. Give one array for each input.")
    by_name = {key: free.pop(name) for key in given for name in (key, f"input.{key}") if name in free}
    in_order = iter(free.values())
    chosen = {key: by_name[key] if key in by_name else next(in_order) for key in given}
    return {key: (value.name, _fitted(given[key], value, path)) for key, value in chosen.items()}


def dynamic_axes(file: OnnxFile, names: Sequence[str]) -> dict[str, tuple[tuple[int, int], ...]]:
    """As a capture has them, for the graph's inputs in this order."""
    declared = {value.name: _dims(value) for value in file.model.graph.input}
    found: dict[str, tuple[tuple[int, int], ...]] = {}
    for position, name in enumerate(names):
        for axis, dim in enumerate(declared[name]):
            if isinstance(dim, str):
                key = f"{axis} of {name}" if dim == "?" else dim
                found[key] = (*found.get(key, ()), (position, axis))
    return found


def _dims(value: onnx.ValueInfoProto) -> list[int | str]:
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in dims]


def _fitted(array: np.ndarray, value: onnx.ValueInfoProto, path: Path) -> np.ndarray:
    dtype, dims = protos.numpy_type(value.type.tensor_type.elem_type), _dims(value)
    fits = len(dims) == array.ndim and all(isinstance(d, str) or d == n for d, n in zip(dims, array.shape, strict=True))
    if value.type.tensor_type.HasField("shape") and not fits:
        raise OnnxdiffError(
            f"{path} takes {value.name} in the shape {dims}, not {list(array.shape)}. "
            "Give that shape, or export the model with dynamic axes."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if dtype.hasobject or not ((is_float(dtype) and is_float(array.dtype)) or np.array_equal(cast, array)):
        raise OnnxdiffError(f"{path} takes {value.name} as {dtype}, which cannot hold this {array.dtype} input.")
    return cast
