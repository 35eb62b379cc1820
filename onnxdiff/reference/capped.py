"""Call a function in a helper process that has a cap on time and memory. Nothing else can stop an ONNX `Loop`."""

import atexit
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from onnxdiff.core.processes import cap_memory, command_for, default_memory
from onnxdiff.errors import NotEvaluable

T = TypeVar("T")

SECONDS = 20
_MOST_GIBIBYTES = 4.0
_one_at_a_time = threading.Lock()


class CapExceeded(NotEvaluable):
    pass


def call_capped(function: Callable[..., T], *arguments: Any) -> T:
    """The function's result or exception."""
    with _one_at_a_time:
        helper = _helper()
        assert helper.stdin and helper.stdout
        try:
            pickle.dump((SECONDS, function, arguments), helper.stdin)
            helper.stdin.flush()
            result, error = pickle.load(helper.stdout)
        except BaseException as failure:
            _helper.cache_clear()
            _end(helper)
            if isinstance(failure, EOFError | OSError | pickle.UnpicklingError):
                raise CapExceeded(f"it did not finish within {SECONDS} s and {_MOST_GIBIBYTES:g} GiB") from None
            raise
    if error:
        raise error
    return result


@cache
def _helper() -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    helper = subprocess.Popen(command_for(__name__), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    atexit.register(_end, helper)
    return helper


def _end(helper: "subprocess.Popen[bytes]") -> None:
    helper.kill()
    with suppress(BrokenPipeError), helper:
        pass  # leaving the block closes the pipes


def main() -> None:
    cap_memory(min(_MOST_GIBIBYTES, default_memory()))
    while True:
        seconds, function, arguments = pickle.load(sys.stdin.buffer)
        # The signal ends the process in native code too, and also when the parent is gone.
        signal.alarm(seconds)
        reply: tuple[Any, Exception | None]
        try:
            reply = function(*arguments), None
        except NotEvaluable as error:
            reply = None, error
        signal.alarm(0)
        with open(sys.stdout.fileno(), "wb", closefd=False) as pipe:
            pickle.dump(reply, pipe)
