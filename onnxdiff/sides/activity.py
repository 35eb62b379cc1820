"""What a worker is doing and on which line, kept in files so that it can still be read after a crash or a kill."""

import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DUMP_SIGNAL = signal.SIGUSR1
"""Makes a worker note its line, even while native code holds the interpreter."""
NO_CALL = -1
"""In place of a call's index, as for a backward pass or a step: a crash there loses that request and no call."""
STARTING = "starting"
DEVICE_LOST = 86
"""The exit status of a worker whose device fails every call."""
OUTDATED = 87
"""That of a worker whose head start does not suit the model."""
_SECONDS_BETWEEN_SAMPLES = 0.02
_HEADING = "(most recent call first):"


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
        return Activity(STARTING)


def last_stack(folder: Path) -> list[tuple[str, int]]:
    """The main thread's files and lines when last seen, outermost first. A dump lists that thread last."""
    dumps = (folder / "stack").read_bytes().decode("unicode_escape", errors="replace")
    frames = re.findall(r'File "(.*)", line (\d+) in', dumps.rpartition(_HEADING)[2])
    return [(file, int(line)) for file, line in reversed(frames)]


def clear_activity(folder: Path) -> None:
    for name in ("activity", "stack"):
        (folder / name).write_bytes(b"")


class ActivityLog:
    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / "activity", os.O_WRONLY)
        self._stack = os.open(folder / "stack", os.O_WRONLY | os.O_APPEND)
        self._current = Activity(STARTING)
        self.catch_crashes()
        faulthandler.register(DUMP_SIGNAL, self._stack)
        threading.Thread(target=self._sample, daemon=True).start()

    def catch_crashes(self) -> None:
        """Take over the fatal signals, also from a framework that has installed its own handlers."""
        faulthandler.disable()
        faulthandler.enable(self._stack)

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
        os.ftruncate(self._stack, 0)  # a line from the last activity would mislead
        os.pwrite(self._file, f"{json.dumps([activity.doing, activity.call])}\n".encode(), 0)

    def _sample(self) -> None:
        """A process that is killed gets no last word, so its line is noted all along."""
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
            if self._current.doing == STARTING:  # It waits for a request, under --watch perhaps for hours.
                continue
            if os.fstat(self._stack).st_size > 1 << 20:
                os.ftruncate(self._stack, 0)
            # In faulthandler's words, but with one write where it makes hundreds.
            frames = traceback.walk_stack(sys._current_frames().get(main))
            text = "".join(f'File "{frame.f_code.co_filename}", line {line} in\n' for frame, line in frames)
            os.write(self._stack, f"{_HEADING}\n{text}".encode("ascii", "backslashreplace"))
