"""Write changed files as a unified diff that `git apply` and `patch -p1` both take."""

import difflib
import os
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path


def folder_for(files: Mapping[str, bytes]) -> Path:
    """Where to apply the diff: the working directory, unless a file lies outside, since neither tool follows `..`."""
    here = Path.cwd().resolve()
    if all(Path(file).is_relative_to(here) for file in files):
        return here
    return Path(os.path.commonpath([Path(file).parent for file in files]))


def unified_diff(old: Mapping[str, bytes], new: Mapping[str, bytes], folder: Path) -> bytes:
    """In bytes, so that each file keeps its encoding and its line ends."""
    return b"".join(line for file in sorted(new) for line in _of_file(old[file], new[file], Path(file), folder))


def changed_lines(old: bytes, new: bytes) -> Iterator[tuple[range, list[bytes], list[bytes]]]:
    """For each change, its lines' numbers in the new text, the lines that go and those that come."""
    before, after = _lines(old), _lines(new)
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            yield range(new_start + 1, new_end + 1), before[start:end], after[new_start:new_end]


def _of_file(old: bytes, new: bytes, file: Path, folder: Path) -> Iterator[bytes]:
    name = os.fsencode(file.relative_to(folder).as_posix())
    name += b"\t" if b" " in name else b""  # It tells `patch` where the name ends.
    for line in difflib.diff_bytes(difflib.unified_diff, _lines(old), _lines(new), b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _lines(text: bytes) -> list[bytes]:
    return BytesIO(text).readlines()
