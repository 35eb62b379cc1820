"""A model's arguments, with every tensor as a NumPy array, and the files that they are read from."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors asks for)
import numpy as np
import safetensors
import safetensors.numpy
from PIL import Image, ImageOps

from onnxdiff.core.mode import LABEL
from onnxdiff.errors import OnnxdiffError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        """Apply `change` to everything inside the tuples, lists and dicts."""
        return Inputs(_map(self.args, change), _map(dict(self.kwargs), change))

    def map_arrays(self, change: Callable[[np.ndarray], Any]) -> "Inputs":
        return self.map(lambda leaf: change(leaf) if isinstance(leaf, np.ndarray) else leaf)

    def arrays(self) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        self.map_arrays(found.append)
        return found

    def __str__(self) -> str:
        return ", ".join(f"{array.dtype.name} {list(array.shape)}" for array in self.arrays()) or "no tensor"


def plain(inputs: Inputs) -> Inputs:
    """The same values in C order and this machine's byte order. Refuses what cannot be compared."""
    arrays = inputs.arrays()
    for array in arrays:
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise OnnxdiffError(f"An input has the dtype {array.dtype}. Give arrays of numbers or booleans.")
    # A later input may well be empty, as an attention cache is at the first step.
    if arrays and arrays[0].size == 0:
        raise OnnxdiffError(f"The input is empty: its shape is {list(arrays[0].shape)}. Give at least one sample.")
    return inputs.map_arrays(lambda array: np.asarray(array, array.dtype.newbyteorder("="), order="C"))


def split_input_option(option: str) -> tuple[str | None, Path]:
    """The keyword and the file of `name=x.npy`, or of a bare `x.npy`."""
    keyword, equals, file = option.partition("=")
    if equals and keyword.isidentifier() and not Path(option).exists():
        return keyword, Path(file).expanduser()
    return None, Path(option).expanduser()


def read_inputs(options: Sequence[str], label: str | None = None) -> Inputs:
    """Read the files of the `--input` options. A keyword before a file of several arrays passes them as one dict."""
    args: list[np.ndarray] = []
    kwargs: dict[str, Any] = {}
    for keyword, path in [*map(split_input_option, options), *([(LABEL, Path(label).expanduser())] if label else [])]:
        arrays = _read(path)
        if keyword:
            named = {keyword: next(iter(arrays.values())) if len(arrays) == 1 else arrays}
        else:
            numbered = {int(name[4:]): name for name in arrays if name.startswith("arr_") and name[4:].isdecimal()}
            args += [arrays[numbered[position]] for position in sorted(numbered)]
            named = {name: array for name, array in arrays.items() if name not in numbered.values()}
        if twice := sorted(named.keys() & kwargs.keys()):
            raise OnnxdiffError(f"The input {twice[0]} is given twice. Leave one of them out.")
        kwargs.update(named)
    return Inputs(tuple(args), kwargs)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        if path.suffix == ".safetensors":
            arrays = safetensors.numpy.load_file(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            arrays = {"arr_0": _read_image(path)}
        elif isinstance(loaded := np.load(path, allow_pickle=False), np.ndarray):
            arrays = {"arr_0": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except FileNotFoundError as error:
        raise OnnxdiffError(f"The input {path} does not exist. Check the name and the working directory.") from error
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
        Image.DecompressionBombError,
    ) as error:
        cause = "it is not a file of plain arrays, and pickles are never loaded" if "pickle" in str(error) else error
        raise _unreadable(path, cause) from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise _unreadable(path, "it is not a file of arrays")
    return arrays


def _read_image(path: Path) -> np.ndarray:
    """Upright RGB, as uint8 [height, width, 3], however the file stores it."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.array(image.convert("RGBA" if "transparency" in image.info else image.mode).convert("RGB"))


def _unreadable(path: Path, cause: object) -> OnnxdiffError:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return OnnxdiffError(f"Cannot read the image {path}: {cause}. Save it again as a PNG or JPEG file.")
    return OnnxdiffError(f"Cannot read the input {path}: {cause}. Save it with numpy.save, numpy.savez or safetensors.")


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_map(item, change) for item in value))
    if type(value) in (tuple, list):
        return type(value)(_map(item, change) for item in value)
    return change(value)
