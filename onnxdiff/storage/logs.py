"""Read recorded outputs: plain array files, and reprod_log's pickled dicts, without running anything from them."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxdiff.core.inputs import read_inputs
from onnxdiff.errors import OnnxdiffError


def is_log(path: str | Path) -> bool:
    """Whether this is an .npy file with one Python object in it, as reprod_log writes."""
    try:
        with open(path, "rb") as file:
            return _at_pickle(file)
    except (OSError, ValueError):
        return False


def read_recorded(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a log, or of an .npy, .npz or .safetensors file. Nested keys are joined with dots."""
    if not is_log(path):
        # An absolute path cannot be taken for NAME=FILE.
        arrays = read_inputs([str(path if "=" not in str(path) else path.absolute())])
        return flattened({**{f"arr_{n}": array for n, array in enumerate(arrays.args)}, **arrays.kwargs})
    try:
        with path.open("rb") as file:
            _at_pickle(file)
            [log] = _ArraysOnly(file).load().state[-1]
        if not isinstance(log, dict):
            raise ValueError("it holds no dict")
        return flattened(log)
    except Exception as error:  # A damaged pickle can raise anything.
        raise OnnxdiffError(f"Cannot read the log {path}: {error}. Only dicts of NumPy arrays are loaded.") from error


def flattened(nested: Any) -> dict[str, np.ndarray]:
    """Arrays of numbers by dotted path, as a model's outputs are named."""
    leaves = list(_leaves(nested, ""))
    arrays = dict(leaves)
    if len(arrays) < len(leaves):
        raise OnnxdiffError("Two recorded values have the same dotted name. Rename one of them")
    if not arrays:
        raise OnnxdiffError("No array was recorded")
    return arrays


_MOST_LEAVES = 1_000_000  # a pickle can refer to one dict many times over, and so be small and hold billions


def _leaves(root: Any, start: str) -> Iterator[tuple[str, np.ndarray]]:
    waiting = [(start, root)]
    for _ in range(_MOST_LEAVES):
        if not waiting:
            return
        path, item = waiting.pop()
        if isinstance(item, Mapping | list | tuple):
            if path.count(".") > 100:
                raise OnnxdiffError("The recorded values are nested without end")
            entries = item.items() if isinstance(item, Mapping) else enumerate(item)
            waiting += reversed([(f"{path}.{key}" if path else str(key), value) for key, value in entries])
        elif item is not None:
            array = item.build() if isinstance(item, _Array) else np.asarray(item)
            if array.dtype.kind in "OSUMm" or array.dtype.names:
                raise OnnxdiffError(f"The recorded value {path} is not an array of numbers")
            yield path, np.asarray(array, array.dtype.newbyteorder("="))
    raise OnnxdiffError(f"More than {_MOST_LEAVES:,} values were recorded")


def _at_pickle(file: IO[bytes]) -> bool:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape == () and dtype.kind == "O"


class _Dtype:
    """NumPy's own classes trust a pickle's state, down to raw pointers, so these stand-ins only keep it."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def build(self) -> np.dtype:
        if not re.fullmatch(r"[biufc]\d+", self.code):
            raise ValueError("an array in it does not hold numbers")
        return np.dtype(self.code).newbyteorder(self.order)


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def build(self) -> np.ndarray:
        *_, shape, dtype, fortran, data = self.state
        return np.frombuffer(data, dtype.build()).reshape(shape, order="F" if fortran else "C")


class _Scalar(_Array):
    def __init__(self, dtype: _Dtype, data: bytes) -> None:
        self.state = ((), dtype, False, data)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        admitted = {
            "collections.OrderedDict": OrderedDict,
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.multiarray.scalar": _Scalar,
        }
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if wanted not in admitted:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return admitted[wanted]
