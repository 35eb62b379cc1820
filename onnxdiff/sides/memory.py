"""Watch the memory of a run, and stop it before the system does."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from onnxdiff.errors import OnnxdiffError

_SECONDS_BETWEEN_SAMPLES = 0.1
_HEADROOM = 512 << 20
"""What two models that are being built can take between two samples, and while they are stopped."""
# A container's limit, and the entry of memory.stat that counts towards it for good: cgroup 2, then cgroup 1.
_CGROUPS = {"/sys/fs/cgroup/memory.max": "anon", "/sys/fs/cgroup/memory/memory.limit_in_bytes": "total_rss"}


class BothDoNotFit(BaseException):
    """The run starts again, with one model at a time. No handler of errors may take it for one."""


def free_memory() -> int:
    found = [psutil.virtual_memory().available]
    for limit, used in _CGROUPS.items():
        with suppress(OSError, KeyError, ValueError):
            counts = dict(map(str.split, Path(limit).with_name("memory.stat").read_text().splitlines()))
            found.append(int(Path(limit).read_text()) - int(counts[used]))
    return min(found)


@contextmanager
def watching_memory(
    workers: Callable[[], Iterable[int]],
    gibibytes: float | None,
    fail: Callable[[BaseException], object],
    *,
    one_at_a_time: bool,
) -> Iterator[None]:
    """Counts the private memory of the workers, by their process ids, and what this process adds to its own."""
    room = gibibytes * 2**30 if gibibytes else free_memory() + one_at_a_time * psutil.swap_memory().free
    if not gibibytes:
        room += sum(map(_private, workers()))  # One that --watch has kept holds its model already.
    limit, done = _private(None) + room - (0 if one_at_a_time else _HEADROOM), threading.Event()
    too_large = OnnxdiffError(
        f"Even one model at a time needs more than the {room / 2**30:.1f} GiB "
        f"{'of --max-memory' if gibibytes else 'of memory that are free'}. "
        "Build both models with fewer layers or in 16 bits, use a smaller batch, or give the run more memory."
    )

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            if sum(map(_private, [None, *workers()])) > limit:
                fail(too_large if one_at_a_time else BothDoNotFit())
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _private(process: int | None) -> int:
    try:
        sizes = psutil.Process(process).memory_info()
    except psutil.Error:
        return 0
    return sizes.rss - getattr(sizes, "shared", 0)
