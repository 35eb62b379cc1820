"""The folder of reproducers, which may also hold files of the user's."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxdiff.errors import OnnxdiffError
from onnxdiff.reproducers.bug_report import BUG_REPORT
from onnxdiff.reproducers.script import DATA, SCRIPT, SIGNATURE

_OWN_FILES = frozenset({SCRIPT, DATA, BUG_REPORT})


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, so that a finished reproducer appears by one rename."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnxdiff-", dir=folder.resolve()) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {folder}: {error.strerror or error}.") from error


def is_taken(path: Path) -> bool:
    return (path.is_symlink() or path.exists()) and not _is_reproducer(path)


def retire_earlier(folder: Path, scratch: Path) -> None:
    """Their numbers are those of another report."""
    for path in list(folder.iterdir()):
        if path.name.isdecimal() and _is_reproducer(path):
            path.rename(scratch / f"earlier-{path.name}")


def _is_reproducer(path: Path) -> bool:
    """And nothing else: a folder that the user has put a file into is theirs."""
    if path.is_symlink() or not (path / SCRIPT).is_file():
        return False
    if not all(each.name in _OWN_FILES and each.is_file() for each in path.iterdir()):
        return False
    return (path / SCRIPT).read_bytes().startswith(SIGNATURE.encode())
