"""Read recorded outputs: plain array files, and reprod_log's pickled dicts, without running anything from them."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.input_files import read_inputs
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.paddle_bfloat16 import as_meant
from onnxdiff.storage.pickles import PickledTensor, Unbuilt, Unpickler, leaves


def is_log(path: str | Path) -> bool:
    """Whether this is an .npy file with one Python object in it, as reprod_log writes."""
    try:
        with open(path, "rb") as file:
            return _at_pickle(file)
    except (OSError, ValueError):
        return False


def read_recorded(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a log, or of any file that can be an input. Nested keys are joined with dots."""
    if not is_log(path):
        # An absolute path cannot be taken for NAME=FILE.
        arrays = read_inputs([str(path if "=" not in str(path) else path.absolute())])
        return flattened({**{f"arr_{n}": array for n, array in enumerate(arrays.args)}, **arrays.kwargs})
    try:
        with path.open("rb") as file:
            _at_pickle(file)
            [log] = Unpickler(file).load().state[-1]
        if not isinstance(log, dict):
            raise ValueError("it holds no dict")
        return flattened(log)
    except Exception as error:  # A damaged pickle can raise anything.
        raise OnnxdiffError(f"Cannot read the log {path}: {error}. Only dicts of NumPy arrays are loaded.") from error


def flattened(nested: Any) -> dict[str, np.ndarray]:
    """Arrays of numbers by dotted path, as a model's outputs are named."""
    try:
        found = [(path, _array(path, item)) for path, item in leaves(nested)]
    except Refused as error:
        raise OnnxdiffError(f"Cannot use what was recorded: {error}") from error
    arrays = dict(found)
    if len(arrays) < len(found):
        raise OnnxdiffError("Two recorded values have the same dotted name. Rename one of them")
    if not arrays:
        raise OnnxdiffError("No array was recorded")
    return arrays


def _array(path: str, item: Any) -> np.ndarray:
    if isinstance(item, Unbuilt):
        raise OnnxdiffError(f"The recorded value {path} asks for {type(item).__name__}, and no code is run")
    array = as_meant(item.lazy().read()) if isinstance(item, PickledTensor) else np.asarray(item)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise OnnxdiffError(f"The recorded value {path} is not an array of numbers")
    return np.asarray(array, array.dtype.newbyteorder("="))


def _at_pickle(file: IO[bytes]) -> bool:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape == () and dtype.kind == "O"
