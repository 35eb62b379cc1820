"""Progress on standard error: a spinner on a terminal, and otherwise a plain line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from onnxdiff.core.text import printable

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def showing_progress(*, verbose: bool) -> Iterator[Callable[[str], None]]:
    if verbose or not sys.stderr.isatty():
        yield _lines(0 if verbose else _SECONDS_BETWEEN_LINES)
        return
    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        task = display.add_task("Starting", total=None)
        yield lambda step: display.update(task, description=printable(step))


def _lines(pause: float) -> Callable[[str], None]:
    started = last = time.monotonic()

    def show(step: str) -> None:
        nonlocal last
        if time.monotonic() - last >= pause:
            last = time.monotonic()
            print(f"[{last - started:5.1f} s] {printable(step)}", file=sys.stderr)

    return show
