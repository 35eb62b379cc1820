"""Output files: checked before the long work, and never left half written."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxdiff.errors import OnnxdiffError


def check_outputs(files: Sequence[Path], folders: Sequence[Path] = (), *, read: Sequence[Path] = ()) -> None:
    """Refuse outputs that cannot be written, or that would destroy each other, source code or a file in `read`."""
    resolved = [os.path.realpath(path) for path in (*files, *folders)]
    for path in (*files, *folders):
        if resolved.count(os.path.realpath(path)) > 1:
            raise OnnxdiffError(f"{path} is named for two outputs. Give each its own name.")
        if path.is_file() and (path.suffix == ".py" or any(old.exists() and path.samefile(old) for old in read)):
            raise OnnxdiffError(f"Writing {path} would overwrite an input or a model file. Choose another name.")
    for path in files:
        if path.is_dir():
            raise OnnxdiffError(f"Cannot write {path}: it is a folder. Give the name of a file.")
        if not _is_stream(path):
            _check_writable(path, path.resolve().parent)
    for path in folders:
        _check_writable(path, path.resolve())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` once the block has succeeded."""
    try:
        if _is_stream(path):
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # A folder lets the draft keep its file name, which some checkpoint formats look at.
        with tempfile.TemporaryDirectory(prefix=".onnxdiff-", dir=target.parent) as folder:
            draft = Path(folder) / target.name
            yield draft
            draft.replace(target)
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {path}: {error.strerror or error}.") from error


def shown_path(file: str | Path) -> str:
    """A path as the user would type it: relative where it lies under the working directory."""
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _check_writable(output: Path, folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
