"""The errors that cross module and process boundaries."""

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


class NotEvaluable(Exception):
    """A call or fragment cannot be evaluated on these inputs. The run goes on without that result."""


def short_reason(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class Crashed(NotEvaluable):
    """The framework's own code brought a worker down, as with a segmentation fault."""
