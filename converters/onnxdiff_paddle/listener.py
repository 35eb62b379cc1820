"""Which listener, if any, records the current thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import paddle

from onnxdiff.converter import Listener, LoopRecorder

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


@contextmanager
def listened_to_by(listener: Listener | None) -> Iterator[None]:
    before, _current.listener = _current.listener, listener
    try:
        yield
    finally:
        _current.listener = before
