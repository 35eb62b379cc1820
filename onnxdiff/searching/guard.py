"""Keep an example away from files, the network and other processes.

The converters leave out the examples whose text shows such a use. This is the second line, for what the text hides.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_REFUSED = (
    *("socket.", "urllib.", "subprocess.", "shutil.", "tempfile.", "webbrowser."),
    *("os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.fork", "os.kill"),
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate", "os.chmod", "os.chown"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_guards: list[object] = []


@contextmanager
def confined() -> Iterator[None]:
    """Inside, Python raises `PermissionError` for these. Files can still be read, since imports need that."""
    _install()
    _guards.append(object())
    try:
        yield
    finally:
        _guards.pop()


@cache
def _install() -> None:
    sys.addaudithook(_refuse)  # It cannot be taken out again.


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if _guards and (event.startswith(_REFUSED) or (event == "open" and arguments[2] & _WRITING)):
        raise PermissionError(f"an example may not use {event}")
