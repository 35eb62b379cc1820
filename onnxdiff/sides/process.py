"""One worker process, seen from its parent."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from onnxdiff.core.processes import command_for
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.recording.failures import user_line
from onnxdiff.sides.activity import (
    DEVICE_LOST,
    DUMP_SIGNAL,
    STARTING,
    Activity,
    clear_activity,
    last_activity,
    last_stack,
)
from onnxdiff.sides.channel import receive, send, unpack
from onnxdiff.sides.interpreter import shared_packages

_LOG_LINES = 8
_SECONDS_TO_DUMP = 0.2
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""A fork copies a table of the pages of its parent, which is shorter with large ones."""


class WorkerDied(Exception):
    """The message completes "The worker ...", and says what it was doing."""

    def __init__(self, fate: str, activity: Activity) -> None:
        self.crashed, self.killed = fate.startswith("crashed"), fate.startswith("was killed")
        self.timed_out = fate.startswith("gave no answer")
        super().__init__(f"{fate} while {activity.doing}")
        self.doing, self.call = activity.doing, activity.call


class WorkerProcess:
    def __init__(
        self, folder: Path, *, timeout: float | None, verbose: bool, python: Path | None = None, forks: bool = False
    ) -> None:
        self._folder = folder
        self._timeout = timeout
        self._timed_out, self._waited = False, 0.0
        clear_activity(folder)
        for array_file in ("requests", "replies"):
            (folder / array_file).touch()
        with (folder / "log").open("wb") as log:
            # A session of its own keeps Ctrl-C from it, and lets one signal end the exporters that it starts too.
            self._process = subprocess.Popen(
                [*command_for("onnxdiff.sides.serve", python), str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if verbose else log,
                env=(_HUGE_PAGES if forks else {}) | _environment(folder) | (shared_packages(folder) if python else {}),
                start_new_session=True,
            )
        self.id = self._process.pid
        threading.Thread(target=self._end_orphans, daemon=True).start()

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._process.returncode

    def ask(self, request: str, *arguments: Any, patience: float | None = None) -> Any:
        """Call a method of the worker's `Server`, and give its result."""
        assert self._process.stdin and self._process.stdout
        self._waited = min(filter(None, [self._timeout, patience]), default=0)
        alarm = threading.Timer(self._waited, self._time_out)
        if self._waited:
            alarm.start()
        try:
            with suppress(BrokenPipeError):
                send(self._process.stdin, (request, arguments), self._folder / "requests")
            packet = receive(self._process.stdout)
        finally:
            alarm.cancel()
        if packet is None:
            self.close()
            raise WorkerDied(self._fate(), last_activity(self._folder))
        outcome, content = unpack(packet)
        if outcome == "not evaluable":
            raise NotEvaluable(content)
        if outcome == "refused":
            raise OnnxdiffError(content)
        if outcome == "failed":
            raise RuntimeError(f"in a worker: {content[0]}") from RuntimeError(content[1])
        return content

    def last_words(self) -> list[str]:
        """Lines for a message: where in the user's code the worker was last seen, and the end of what it printed."""
        text = (self._folder / "log").read_text(errors="replace")
        printed = [f"  | {line[:200]}" for line in text.splitlines() if line.strip()]
        exact = self._timed_out or self._process.returncode != -signal.SIGKILL
        return [*user_line(last_stack(self._folder), "at" if exact else "last seen at"), *printed[-_LOG_LINES:]]

    def last_seen(self, label: str) -> list[str]:
        doing = last_activity(self._folder).doing
        return [] if doing == STARTING else [f"{label} was {doing}.", *user_line(last_stack(self._folder))]

    def note_line(self) -> None:
        """Have the worker write where it is now. Its own samples stop while native code holds the interpreter."""
        if last_activity(self._folder).doing != STARTING:  # until then the signal would end it
            self._process.send_signal(DUMP_SIGNAL)
            time.sleep(_SECONDS_TO_DUMP)

    def kill(self) -> None:
        """End the worker and its children. Safe from any thread and from a signal handler."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass  # leaving the block closes the pipes
        self._process.wait()

    def _end_orphans(self) -> None:
        """A child that native code forked holds the pipes, and `ask` would wait for it."""
        self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _time_out(self) -> None:
        self._timed_out = True
        self.note_line()
        self.kill()

    def _fate(self) -> str:
        status = self._process.returncode
        if self._timed_out:
            return f"gave no answer within the timeout of {self._waited:g} s"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory,"
        if status == DEVICE_LOST:
            return "met a device error"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        return f"exited with status {status}"


def _environment(folder: Path) -> dict[str, str]:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # The slower model is often the only one at work, so each may use all cores. A thread pool that spins while it waits
    # would take them from the other.
    sharing = {
        "OMP_NUM_THREADS": str(min(allowed, psutil.cpu_count(logical=False) or allowed)),
        "OMP_WAIT_POLICY": "PASSIVE",
        "KMP_BLOCKTIME": "0",
        "OPENBLAS_THREAD_TIMEOUT": "4",
    }
    # Whatever the frameworks leave in their temporary folder goes with ours.
    return {**sharing, **os.environ, "TMPDIR": str(folder)}
