"""For `--watch`: a worker notes each file that it opens, in a file that can still be read after a crash."""

import json
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxdiff.sides.file_watch import hear_files
from onnxdiff.sides.import_hook import compile_from

Stamp = list[int] | None
"""Changes whenever a file does. None where there is no such file."""
_NOTES = "notes"


def stamp(file: str | Path) -> Stamp:
    """No program can set the time of the last change of status, as it can that of the last write."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def changed_since(file: str | Path, nanoseconds: int) -> bool:
    found = stamp(file)
    return found is not None and found[0] > nanoseconds


@dataclass
class Notes:
    read: dict[str, Stamp] = field(default_factory=dict)
    """Each file as it was just before it was first read."""
    written: set[str] = field(default_factory=set)
    framework: tuple[str, dict[str, str | None]] | None = None
    """The first that was imported, and what the model's code had changed in the environment by then."""

    @staticmethod
    def of(folder: Path) -> "Notes":
        notes, file = Notes(), folder / _NOTES
        # The last piece is empty, or a line that is still being written.
        for line in file.read_text().split("\n")[:-1] if file.exists() else ():
            kind, name, more = json.loads(line)
            if kind == "read":
                notes.read[name] = more
            elif kind == "written":
                notes.written.add(name)
            else:
                notes.framework = notes.framework or (name, more)
        return notes

    def changed(self) -> list[str]:
        return [file for file, before in self.read.items() if stamp(file) != before]


class NoteTaker:
    """Its hooks stay for good, so this is for workers only."""

    def __init__(self, folder: Path, ours: Iterable[Path], since: int) -> None:
        """Source files that have changed `since` that time are compiled anew. `ours` are folders that do not count."""
        self._file = os.open(folder / _NOTES, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._ignored = ("/proc/", "/sys/", "/dev/", *(f"{each}/" for each in (folder, *ours)))
        self._noted: set[tuple[str, str]] = set()
        hear_files(self._hear)

        def changed_source(path: str) -> bytes | None:
            self._hear(path, True, False)
            # Python takes bytecode for current if the source has kept its size and its time in whole seconds.
            return Path(path).read_bytes() if changed_since(path, since) else None

        compile_from(changed_source)

    def note(self, kind: str, name: str, more: Any = None) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            os.write(self._file, f"{json.dumps([kind, name, more])}\n".encode())

    def _hear(self, file: Any, reads: bool, writes: bool) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(file))
        if path.startswith(self._ignored) or "/__pycache__/" in path:
            return
        if reads:
            self.note("read", path, stamp(path))
        if writes:
            self.note("written", path)
