"""Output files: checked before the long work, and never left half written."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import OnnxdiffError


def check_outputs(files: Sequence[Path], folders: Sequence[Path] = (), *, read: Sequence[Path] = ()) -> None:
    """Refuse outputs that cannot be written, or that would destroy each other, source code or a file in `read`."""
    resolved = [os.path.realpath(path) for path in (*files, *folders)]
    for path in (*files, *folders):
        if resolved.count(os.path.realpath(path)) > 1:
            raise OnnxdiffError(f"{path} is named for two outputs. Give each its own name.")
        if path.is_file() and ".py" in (path.suffix, path.resolve().suffix):
            raise _overwrites(path)
    check_unread((*files, *folders), read)
    for path in files:
        if path.is_dir():
            raise OnnxdiffError(f"Cannot write {path}: it is a folder. Give the name of a file.")
        if not _is_stream(path):
            _check_writable(path, path.resolve().parent)
    for path in folders:
        _check_writable(path, path.resolve())


def check_unread(replaced: Iterable[Path], read: Iterable[Path]) -> None:
    """Refuse to replace a file that is read, under whatever name or link."""
    inputs = {identity(path) for path in read if path.is_file()}
    for path in replaced:
        if path.is_file() and identity(path) in inputs:
            raise _overwrites(path)


def identity(file: Path) -> tuple[int, int]:
    """What all the names of one file have in common."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` once the block has succeeded."""
    try:
        if _is_stream(path):
            yield path
            return
        target = path.resolve()
        # A folder lets the draft keep its file name, which some checkpoint formats look at.
        with scratch_folder(target.parent) as folder:
            draft = folder / target.name
            yield draft
            keep_permissions(target, draft)
            draft.replace(target)
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {path}: {error.strerror or error}.") from error


def keep_permissions(old: Path, new: Path) -> None:
    """Give a file or a folder, and what it holds, the permissions and the group of what it is about to replace."""
    if not old.exists():
        return
    for inner in new.iterdir() if new.is_dir() else ():
        keep_permissions(old / inner.name, inner)
    with suppress(OSError):  # Only a member may give a file to a group.
        os.chown(new, -1, old.stat().st_gid)
    if new.stat().st_mode != old.stat().st_mode:  # Some disks have one mode for all, and refuse to set any.
        shutil.copymode(old, new)


def shown_path(file: str | Path) -> str:
    """A path as the user would type it: relative where it lies under the working directory."""
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def short_path(file: str) -> str:
    """An installed library's file goes by its package, wherever pip has put that."""
    folder = library_folder(file)
    return shown_path(file) if folder is None else Path(file).relative_to(folder).as_posix()


def library_folder(file: str | Path) -> Path | None:
    """The folder into which pip has installed this file, if it has."""
    return next(filter(_holds_libraries, Path(file).parents), None)


@cache
def _holds_libraries(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _overwrites(path: Path) -> OnnxdiffError:
    return OnnxdiffError(f"Writing {path} would overwrite an input or a model file. Choose another name.")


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
