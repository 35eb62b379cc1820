"""The errors that cross module and process boundaries."""

from collections.abc import Iterator
from pathlib import Path


class OnnxdiffError(Exception):
    """The run cannot go on. The message is for the user: it gives the cause and what to do next."""


class OutOfSpace(OnnxdiffError):
    """A run's tensors do not fit into its folder. That is never the model's fault."""

    def __init__(self, folder: Path, cause: str | None) -> None:
        super().__init__(
            f"Cannot store the run's tensors in {folder.parent}: {cause}. "
            "Make room, point TMPDIR at a larger disk, or use a smaller batch."
        )


class DeviceLost(OnnxdiffError):
    """After an error inside a CUDA kernel, every later call on that device fails, until the process ends."""

    def __init__(self, device: str, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"A kernel failed on {device}, and this process cannot use that device any more: {cause}\n"
            "The usual cause is an index out of range. Start Python again. If the model runs without onnxdiff, name "
            "its file in place of the live model: a worker process is replaced after such an error in a replay."
        )


class NotEvaluable(Exception):
    """A call or fragment cannot be evaluated on these inputs. The run goes on without that result."""


def short_reason(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class ExportFailure(str):
    """The reason for a refusal that an exception gave. Unlike a plain one, it may say nothing about the call."""

    passing: bool
    """A package, a file or memory was lacking, so the next run may do better."""

    def __new__(cls, reason: str, error: BaseException | None = None) -> "ExportFailure":
        failure = super().__new__(cls, reason)
        failure.passing = any(isinstance(each, ImportError | OSError | MemoryError) for each in chain_of(error))
        return failure


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that a handler turned into it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class Crashed(NotEvaluable):
    """The framework's own code brought a worker down, as with a segmentation fault."""
