"""Which listener, if any, records the current thread."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

import paddle

from onnxdiff.converter import Listener, LoopRecorder

P = ParamSpec("P")
T = TypeVar("T")
_in_dynamic_mode = paddle.in_dynamic_mode


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()


def current_listener() -> Listener | None:
    """The listener to tell of a call that starts now. None means: just run Paddle's own code."""
    listener = _current.listener
    return None if listener is None or listener.busy or not _in_dynamic_mode() else listener


def loop_recorder() -> LoopRecorder | None:
    return cast(LoopRecorder, listener) if getattr(listener := current_listener(), "in_loop", False) else None


class listened_to_by:
    """Each call enters this several times, and a context manager that is made of a generator is far slower."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        self._before, _current.listener = _current.listener, self._listener

    def __exit__(self, *_: object) -> None:
        _current.listener = self._before


def unheard(function: Callable[P, T]) -> Callable[P, T]:
    """No listener is told of what this function runs."""

    @wraps(function)
    def quietly(*args: P.args, **kwargs: P.kwargs) -> T:
        with listened_to_by(None):
            return function(*args, **kwargs)

    return quietly
