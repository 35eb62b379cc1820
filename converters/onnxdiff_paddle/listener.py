"""Which listener, if any, records the current thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from onnxdiff.capture.converter import Listener

_in_dynamic_mode = paddle.in_dynamic_mode


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()


def current_listener() -> Listener | None:
    """The listener to tell of a call that starts now. None means: just run Paddle's own code."""
    listener = _current.listener
    return None if listener is None or listener.busy or not _in_dynamic_mode() else listener


@contextmanager
def listened_to_by(listener: Listener | None) -> Iterator[None]:
    before, _current.listener = _current.listener, listener
    try:
        yield
    finally:
        _current.listener = before
