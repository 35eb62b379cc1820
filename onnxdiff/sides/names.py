"""What a model's name stands for. Nothing here runs the user's code."""

import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from onnxdiff.errors import OnnxdiffError


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As the user gave it."""
    file: Path | None
    module: str | None
    """An importable module's dotted name, where the name is not a path."""
    member: str | None
    """The class or function picked with `:Name`."""


def find_model(name: str) -> ModelSource:
    """Resolve `model`, `model.py`, a folder or `package.module`, each with an optional `:Name`."""
    target, _, member = name.rpartition(":")
    if not target or not member.isidentifier():
        target, member = name, ""
    path = Path(target).expanduser()
    for file in (path, Path(f"{path}.py")):
        if file.is_file() and file.suffix == ".py":
            return ModelSource(name, file.absolute(), None, member or None)
    if path.is_dir():
        return ModelSource(name, _file_in(path).absolute(), None, member or None)
    if path.exists():
        raise OnnxdiffError(f"{target} is not a Python file. Name a .py file whose build() returns the model.")
    if path.suffix != ".py" and _is_importable(target):
        return ModelSource(name, None, target, member or None)
    tried = "no such file" if path.suffix == ".py" else f"no {target}.py, no such folder and no such module"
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
