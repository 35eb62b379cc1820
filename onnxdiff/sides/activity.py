"""What a worker is doing, kept in a file so that it can still be read after a crash or a kill."""

import json
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxdiff.sides.failures import user_line


@dataclass(frozen=True)
class Activity:
    doing: str
    """Completes "The worker crashed while ..."."""
    call: int | None = None
    """The call being replayed."""


def last_activity(folder: Path) -> Activity:
    try:
        return Activity(*json.loads((folder / "activity").read_bytes().partition(b"\n")[0]))
    except (FileNotFoundError, ValueError):
        return Activity("starting")


class ActivityLog:
    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / "activity", os.O_WRONLY | os.O_CREAT)
        self._current = Activity("starting")

    @contextmanager
    def doing(self, what: str, call: int | None = None) -> Iterator[None]:
        outer = self._current
        self._write(Activity(what, call))
        try:
            yield
        finally:
            self._write(outer)

    def _write(self, activity: Activity) -> None:
        self._current = activity
        os.pwrite(self._file, f"{json.dumps([activity.doing, activity.call])}\n".encode(), 0)


class WatchedConverter:
    """A converter that logs each call of a recorded run, and the export."""

    def __init__(self, converter: Any, log: ActivityLog) -> None:
        self._converter = converter
        self._log = log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._converter, name)

    def listening(self, listener: Any) -> Any:
        return self._converter.listening(_WatchedListener(listener, self._log))

    def export(self, examples: Sequence[Any]) -> Any:
        with self._log.doing("exporting the calls to ONNX"):
            return self._converter.export(examples)


class _WatchedListener:
    def __init__(self, listener: Any, log: ActivityLog) -> None:
        self._listener = listener
        self._log = log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listener, name)

    def call(self, operation: Any, *rest: Any, **named: Any) -> Any:
        line = user_line(traceback.walk_stack(None))
        with self._log.doing(f"running {operation.name}{f' at {line}' if line else ''}"):
            return self._listener.call(operation, *rest, **named)
