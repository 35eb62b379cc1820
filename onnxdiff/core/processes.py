"""Start a module of ours in another process, cap a process's memory, and pace its garbage collector."""

import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""The collector's default pace suits no program that keeps nearly all the objects that it makes."""
# Under `-m`, a user's onnx.py in the working directory would stand in for ours. Python 3.10 has no switch for that.
_LAUNCH = "import sys; sys.path[:] = filter(None, sys.path); import {0}; {0}.main()"


def command_for(module: str, python: str | os.PathLike[str] | None = None) -> list[str]:
    """Calls the module's `main`."""
    return [os.fspath(python or sys.executable), "-u", "-c", _LAUNCH.format(module)]


def default_memory() -> float:
    """Half of the machine's, in GiB."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**31


def cap_memory(gibibytes: float) -> None:
    """Mapped files, libraries and a GPU's reserved addresses do not count. A lower cap that is in force stays."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    caps = [cap for cap in (soft, int(gibibytes * 2**30)) if cap != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(caps), hard))


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For the user's own process. With two frameworks loaded, each full collection takes about a second."""
    before = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
