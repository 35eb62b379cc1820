"""How every command ends: the exit status, and errors without a traceback."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from onnxdiff.core.text import printable
from onnxdiff.errors import OnnxdiffError

EXIT_STATUS = {"match": 0, "mismatch": 1, "error": 2, "inconclusive": 3}
INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def reporting_errors(*, verbose: bool) -> Iterator[None]:
    """Turn any failure into status 2, since Python's own status for an exception, 1, would say `mismatch`."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *map(printable, interrupt.args), sep="\n", file=sys.stderr)
        # An interrupt that passed through exec(), as in an import that makes dataclasses, counts as unhandled until
        # the next exec(), and Python would end by the signal in place of this status.
        exec("")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        show_error(error, verbose=verbose)
        raise typer.Exit(EXIT_STATUS["error"]) from None


def show_error(error: Exception, *, verbose: bool) -> None:
    if verbose:
        traceback.print_exception(error)
    print("error:", "\n".join(map(printable, _message(error).splitlines())), file=sys.stderr)


def _message(error: Exception) -> str:
    if isinstance(error, OnnxdiffError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "the run ran out of memory. Use a smaller batch."
    if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
        return 'ONNX Runtime is not installed. In a clone of onnxdiff, run: pip install ".[cpu]"'
    return (
        f"an internal error stopped the run: {type(error).__name__}: {error}\n"
        "This is a fault in onnxdiff, and says nothing about the models. Please report it with the output of --verbose."
    )
