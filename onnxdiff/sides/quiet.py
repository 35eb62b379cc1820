"""Keep the frameworks' and exporters' chatter out of the terminal while live models run."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silenced() -> Iterator[None]:
    """Works on the file descriptors, since much of the chatter comes from C++."""
    _flush()
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="(?!onnxdiff)")  # Our own are faults, which the tests must see.
            for descriptor in kept:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        _flush()
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
