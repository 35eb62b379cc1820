"""What a model's name stands for. Nothing here runs the user's code."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from onnxdiff.core.framework import Framework
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.literals import parse_call
from onnxdiff.storage.steps import ranks_in, steps_in

_FILE_SUFFIXES = (".py", ".onnx", ".pt2", ".json", ".pdiparams", ".npy")
_CALL = re.compile(r"([^:]+):([\w.]+\s*\(.*)", re.DOTALL)
ARCHIVES = "onnxdiff.archives"
"""The entry points that load a framework's exported file as a live model, each named as the file's suffix."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As the user gave it."""
    file: Path | None
    module: str | None
    """An importable module's dotted name, where the name is not a path."""
    member: str | None
    """The class or function picked with `:Name`, or a call such as `Name(10)`."""
    patched: Mapping[str, bytes] | None = None
    """For `--patch`: the texts to load in place of these files', by real path."""


@dataclass(frozen=True)
class StoredSource:
    """A file or folder that stands for a model, and holds no code."""

    name: str
    path: Path
    kind: Literal["capture", "series", "job", "onnx", "program", "log"]
    framework: Framework | None = None
    """That of a program."""


def find_source(name: str) -> ModelSource | StoredSource:
    if _CALL.fullmatch(name):  # It can be too long for a path.
        return find_model(name)
    path = Path(name).expanduser()
    if any((path / own).exists() for own in ("capture.json", "tensors.safetensors")):
        return StoredSource(name, path, "capture")
    if path.is_dir() and ranks_in(path):
        return StoredSource(name, path, "job")
    if path.is_dir() and steps_in(path):
        return StoredSource(name, path, "series")
    if path.suffix == ".py" or (not path.is_file() and Path(f"{path}.py").exists()):
        return find_model(name)
    # The descriptions bring onnx along, which a model file need not wait for.
    from onnxdiff.core.registry import frameworks, installed

    for framework in frameworks().values():
        if framework.program and framework.program.files(path):
            return StoredSource(name, path, "program", framework)
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".onnx":
        return StoredSource(name, path, "onnx")
    if suffix in (".npy", ".npz"):
        return StoredSource(name, path, "log")
    if suffix[1:] in installed(ARCHIVES).names:
        return ModelSource(name, path.absolute(), None, None)
    return find_model(name)


def find_model(name: str) -> ModelSource:
    """Resolve `model`, `model.py`, a folder or `package.module`, each with an optional `:Name` or `:Name(10)`."""
    target, _, member = name.rpartition(":")
    if call := _CALL.fullmatch(name):
        target, member = call.groups()
        parse_call(member)
    elif not target or not member.isidentifier():
        target, member = name, ""
    path = Path(target).expanduser()
    for file in (path, Path(f"{path}.py")):
        if file.is_file() and file.suffix == ".py":
            return ModelSource(name, file.absolute(), None, member or None)
    if path.is_dir():
        return ModelSource(name, _file_in(path).absolute(), None, member or None)
    if path.exists():
        raise OnnxdiffError(
            f"{target} is not a Python file. Name a .py file whose build() returns the model, a capture, "
            "an .onnx file, a .pt2 archive or a Paddle inference model. A checkpoint alone holds no model."
        )
    if path.suffix != ".py" and _is_importable(target):
        return ModelSource(name, None, target, member or None)
    tried = "no such file" if path.suffix in _FILE_SUFFIXES else f"no {target}.py, no such folder and no such module"
    raise OnnxdiffError(f"Cannot find the model {target}: there is {tried}. Check the name and the working directory.")


def _file_in(folder: Path) -> Path:
    package = folder / "__init__.py"
    if package.is_file() and package.stat().st_size:
        return package
    files = sorted(set(folder.glob("*.py")) - {package})
    if folder / "model.py" in files:
        return folder / "model.py"
    if len(files) == 1:
        return files[0]
    held = f"holds {', '.join(file.name for file in files)}" if files else "holds no Python file"
    raise OnnxdiffError(f"The folder {folder} {held}. Name the model's file, or call it model.py.")


def _is_importable(module: str) -> bool:
    parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        return False
    return bool(parts[0] in sys.modules or PathFinder.find_spec(parts[0], [str(Path.cwd())]) or find_spec(parts[0]))
