"""Run a piece of work in a copy of this process, which may crash or hang.

A copy costs 40 ms, where a new process would import the frameworks for 10 s. It also starts from memory that no earlier
kernel has written over.
"""

import os
import pickle
import resource
import signal
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.processes import cap_memory

Tell = Callable[[Any], None]
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_WAITING = 15
"""Times the limit on CPU time: how long a copy may take by the clock, as in a deadlock."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    """Of CPU time, between two messages."""
    gibibytes: float


@dataclass(frozen=True)
class Ended:
    told: list[Any]
    finished: bool
    crash: str | None
    """The signal's name, if native code brought the copy down. A limit is no crash."""


def forked(work: Callable[[Tell], object], limits: Limits) -> Ended:
    """`work` gets a function that passes a message back at once, so that a crash loses none."""
    with tempfile.TemporaryFile(buffering=0) as file:

        def tell(message: Any) -> None:
            file.write(pickle.dumps(message))
            _wind_up(limits)

        if not (child := os.fork()):
            try:
                for fault in _FAULTS:
                    signal.signal(fault, signal.SIG_DFL)  # A framework's own handler can hang on a broken heap.
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                cap_memory(limits.gibibytes)
                _wind_up(limits)
                work(tell)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        file.seek(0)
        told = []
        with suppress(EOFError, pickle.UnpicklingError), open(file.fileno(), "rb", closefd=False) as messages:
            while True:
                told.append(pickle.load(messages))
    return Ended(told, status == 0, signal.strsignal(-status) if -status in _FAULTS else None)


def _wind_up(limits: Limits) -> None:
    """The default action of either signal ends the process, also inside native code."""
    signal.setitimer(signal.ITIMER_PROF, limits.seconds)
    signal.setitimer(signal.ITIMER_REAL, _WAITING * limits.seconds)
