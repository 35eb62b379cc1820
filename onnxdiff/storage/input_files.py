"""Read a model's arguments from images and the files of NumPy, safetensors, torch and Paddle. No code is run."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from PIL import Image, ImageOps

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LABEL
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.paddle_bfloat16 import as_meant

_IMAGES = (".png", ".jpg", ".jpeg")
SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".pdtensor", *_IMAGES)

_HOW = "Save it with numpy.save, numpy.savez, safetensors, torch.save or paddle.save."
_FLOAT8 = "NumPy has not recorded which 8-bit float it holds", "Save it as float32, or with safetensors."
_TABLE = "it is a table in text, which has no dtype", "Read it with numpy.loadtxt, and save that with numpy.save."


def split_input_option(option: str) -> tuple[str | None, Path]:
    """The keyword and the file of `name=x.npy`, or of a bare `x.npy`."""
    keyword, equals, file = option.partition("=")
    if equals and keyword.isidentifier() and not Path(option).exists():
        return keyword, Path(file).expanduser()
    return None, Path(option).expanduser()


def read_inputs(options: Sequence[str], label: str | None = None) -> Inputs:
    """Read the files of the `--input` options. A keyword before a file of several arrays passes them as one value."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for keyword, path in [*map(split_input_option, options), *([(LABEL, Path(label).expanduser())] if label else [])]:
        held, named = read_file(path), {}
        if keyword:
            named = {keyword: next(iter(held.values())) if isinstance(held, dict) and len(held) == 1 else held}
        elif not isinstance(held, dict):
            args += held if isinstance(held, list | tuple) else [held]
        elif all(isinstance(name, str) for name in held):
            numbered = {int(name[4:]): name for name in held if name.startswith("arr_") and name[4:].isdecimal()}
            args += [held[numbered[position]] for position in sorted(numbered)]
            named = {name: value for name, value in held.items() if name not in numbered.values()}
        else:
            raise _unreadable(path, "its keys are not names of arguments", "Pass it whole, as --input NAME=FILE.")
        if twice := sorted(named.keys() & kwargs.keys()):
            raise OnnxdiffError(f"The input {twice[0]} is given twice. Leave one of them out.")
        kwargs.update(named)
    return Inputs(tuple(args), kwargs)


def read_file(path: Path) -> Any:
    """An array, or dicts, lists and tuples with arrays in them."""
    try:
        held = _read_image(path) if path.suffix.lower() in _IMAGES else _by_content(path)
    except FileNotFoundError as error:
        raise OnnxdiffError(f"The input {path} does not exist. Check the name and the working directory.") from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError) as error:
        if "<f1" in str(error):
            raise _unreadable(path, *_FLOAT8) from error
        objects = "it holds Python objects, and NumPy's pickles are never loaded"
        raise _unreadable(path, objects if "allow_pickle" in str(error) else error) from error
    if not Inputs((held,)).arrays():
        raise _unreadable(path, "it holds no array")
    return held


def _by_content(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(MAGIC_PREFIX):
        return _typed(np.load(path), path)
    if start.startswith(b"PK"):
        with np.load(path) as archive:
            if all(name.endswith(".npy") for name in archive.zip.namelist()):
                return {name: _typed(np.asarray(array), path) for name, array in archive.items()}
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        raise _unreadable(path, *_TABLE)
    from onnxdiff.storage.checkpoints import read_saved  # An .npy file need not wait for pydantic.

    try:
        return read_saved(path)
    except OnnxdiffError as error:
        cause = str(error).removeprefix(f"Cannot read {path}: ").removesuffix(".")
        raise _unreadable(path, cause.replace("a file of safetensors", "a file of NumPy, safetensors")) from error


def _read_image(path: Path) -> np.ndarray:
    """Upright RGB, as uint8 [height, width, 3], however the file stores it."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.array(image.convert("RGBA" if "transparency" in image.info else image.mode).convert("RGB"))


def _typed(array: np.ndarray, path: Path) -> np.ndarray:
    """NumPy saves the dtypes that it lacks as raw bytes. Of those in use, only bfloat16 has two."""
    if array.dtype == np.dtype("V1"):
        raise _unreadable(path, *_FLOAT8)
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else as_meant(array)


def _unreadable(path: Path, cause: object, advice: str = _HOW) -> OnnxdiffError:
    if path.suffix.lower() in _IMAGES:
        return OnnxdiffError(f"Cannot read the image {path}: {cause}. Save it again as a PNG or JPEG file.")
    return OnnxdiffError(f"Cannot read the input {path}: {cause}. {advice}")
