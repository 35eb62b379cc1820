"""Run a worker under another environment's interpreter."""

import os
import shutil
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from onnxdiff.errors import OnnxdiffError


def find_interpreter(name: str | os.PathLike[str]) -> Path:
    """A command, a path or an environment's folder. Links are kept: a virtual environment's interpreter is one."""
    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(name))
    if found is None:
        raise OnnxdiffError(f"There is no interpreter {name}. Name an environment's folder or its bin/python.")
    return Path(found).absolute()


def shared_packages(folder: Path) -> dict[str, str]:
    """The variables that make a worker import this very onnxdiff, and nothing else of this environment.

    Both ends of the pipe are then one release, whichever the other environment has.
    """
    shared, own = folder / "packages", distribution("onnxdiff")
    if not shared.exists():
        metadata = shared / f"onnxdiff-{own.version}.dist-info"
        metadata.mkdir(parents=True)
        for name in ("METADATA", "entry_points.txt"):
            (metadata / name).write_text(own.read_text(name) or "", encoding="utf-8")
        for package in {entry.module.partition(".")[0] for entry in own.entry_points}:
            spec = find_spec(package)
            assert spec is not None and spec.origin is not None
            (shared / package).symlink_to(Path(spec.origin).parent)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(shared), os.environ.get("PYTHONPATH")]))}
