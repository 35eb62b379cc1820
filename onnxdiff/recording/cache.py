"""Exported fragments and refusals on disk, shared between runs and processes."""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxdiff.core.fragment import Fragment

_DIGEST_SIZE = hashlib.sha256().digest_size
_FRAGMENT, _REFUSAL = b"F", b"R"
_DISK_BLOCK = 4096


@dataclass(frozen=True)
class FragmentCache:
    """A cache that cannot be read or written costs time and nothing else, so no method raises over the disk."""

    folder: Path
    limit: int = 512 * 2**20
    """In bytes."""

    @classmethod
    def default(cls) -> "FragmentCache":
        return cls(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxdiff" / "fragments")

    def get(self, key: str) -> Fragment | str | None:
        """The fragment, or why there is none. None for an entry that is missing or damaged."""
        try:
            data = (self.folder / key).read_bytes()
        except OSError:
            return None
        digest, body = data[:_DIGEST_SIZE], data[_DIGEST_SIZE:]
        if hashlib.sha256(body).digest() != digest:
            return None
        with suppress(OSError):
            os.utime(self.folder / key)
        return Fragment(body[1:]) if body.startswith(_FRAGMENT) else body[1:].decode()

    def put(self, key: str, entry: Fragment | str) -> None:
        body = _FRAGMENT + entry.data if isinstance(entry, Fragment) else _REFUSAL + entry.encode()
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as draft:
                draft.write(hashlib.sha256(body).digest() + body)
            os.replace(draft.name, self.folder / key)

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest fit the limit."""
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self.folder.iterdir()]
            total = 0
            for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
                total += max(status.st_size, _DISK_BLOCK)
                if total > self.limit:
                    path.unlink(missing_ok=True)
