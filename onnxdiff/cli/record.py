"""`onnxdiff record`: record a training script that was not changed."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnxdiff.cli.status import reporting_errors

_COMMAND = "What starts the training, after `--`: python train.py, torchrun or paddle.distributed.launch."
_MODEL = "The class of the model to record. Default: the outermost model that an optimizer trains."


def record(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help=_COMMAND)],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    skip: Annotated[int, Option(metavar="N", min=0, help="Leave out the model's first N calls.")] = 0,
    every: Annotated[int, Option(metavar="N", min=1, help="Store each N-th call.")] = 1,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Store N calls. Default: all.")] = None,
    model: Annotated[str | None, Option(metavar="CLASS", help=_MODEL)] = None,
) -> None:
    """Run a training script as it is, and store its model's calls, gradients and updates.

    Exit status: the command's own if that fails, 2 if recording fails, and else 0.
    """
    with reporting_errors(verbose=False):
        from onnxdiff.commands.record_script import record_command

        status = record_command(command, output, model, {"skip": skip, "every": every, "steps": steps})
    raise Exit(status)
