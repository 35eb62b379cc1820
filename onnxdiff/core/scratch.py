"""Scratch folders that a later run removes, if their own run was killed before it could."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = ".onnxdiff-lock"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder that goes with the block: a hidden one in `parent`, or else one in the temporary folder."""
    prefix = ".onnxdiff-" if parent else "onnxdiff-"
    parent = (parent or Path(tempfile.gettempdir())).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.glob(f"{prefix}*"):
        _remove_if_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name:
        unlocked = Path(name, f"{_LOCK}.new")
        with unlocked.open("wb") as lock:
            # The system frees the lock however this process ends. On a disk without locks, nothing is ever removed.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                unlocked.rename(Path(name, _LOCK))
            yield Path(name)


def _remove_if_abandoned(folder: Path) -> None:
    """A folder without our lock is someone else's, and one whose lock is held is in use."""
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
