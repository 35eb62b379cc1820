"""The folder of reproducers, which may also hold files of the user's."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxdiff.core.files import keep_permissions
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reproducers.bug_report import BUG_REPORT
from onnxdiff.reproducers.script import DATA, SCRIPT

_OWN_FILES = frozenset({SCRIPT, DATA, BUG_REPORT})
_SEAL = b"# A later run keeps this folder if its files no longer have this checksum: "


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, so that a finished reproducer appears by one rename."""
    try:
        with scratch_folder(folder) as scratch:
            yield scratch
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {folder}: {error.strerror or error}.") from error


def is_taken(path: Path) -> bool:
    return (path.is_symlink() or path.exists()) and not _is_reproducer(path)


def retire_earlier(folder: Path, scratch: Path) -> None:
    """Their numbers are those of another report."""
    for path in list(folder.iterdir()):
        if path.name.isdecimal() and _is_reproducer(path):
            path.rename(scratch / f"earlier-{path.name}")


def publish(draft: Path, folder: Path) -> None:
    """Move a finished reproducer from the scratch folder into place, with the checksum that tells of later edits."""
    script = (draft / SCRIPT).read_bytes() + b"\n"
    (draft / SCRIPT).write_bytes(script + _seal(draft, script))
    keep_permissions(draft.with_name(f"earlier-{draft.name}"), draft)
    draft.rename(folder / draft.name)


def _seal(path: Path, script: bytes) -> bytes:
    digest = hashlib.sha256(script)
    for file in (path / DATA, path / BUG_REPORT):
        if file.exists():
            digest.update(file.read_bytes())
    return _SEAL + digest.hexdigest()[:16].encode() + b"\n"


def _is_reproducer(path: Path) -> bool:
    """And nothing else: a folder in which the user has added or edited a file is theirs."""
    if path.is_symlink() or not (path / SCRIPT).is_file():
        return False
    if not all(each.name in _OWN_FILES and each.is_file() for each in path.iterdir()):
        return False
    script, start, rest = (path / SCRIPT).read_bytes().rpartition(_SEAL)
    return start + rest == _seal(path, script)
