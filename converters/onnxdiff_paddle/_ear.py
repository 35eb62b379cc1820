"""Which listener, if any, hears the current thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from onnxdiff.capture.converter import Listener

_in_dynamic_mode = paddle.in_dynamic_mode


class _Ear(threading.local):
    listener: Listener | None = None


_ear = _Ear()


def current_listener() -> Listener | None:
    """The listener to tell of a call that starts now. None means: just run Paddle's own code."""
    listener = _ear.listener
    return None if listener is None or listener.busy or not _in_dynamic_mode() else listener


@contextmanager
def heard_by(listener: Listener | None) -> Iterator[None]:
    before, _ear.listener = _ear.listener, listener
    try:
        yield
    finally:
        _ear.listener = before
