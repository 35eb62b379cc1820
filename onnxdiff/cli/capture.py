"""`onnxdiff capture MODEL`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.escaping import printable


def capture(
    model: Annotated[str, Argument(metavar="MODEL", help="A .py file, folder or module; file.py:Name picks one.")],
    inputs: Annotated[
        list[str],
        Option("--input", metavar="[NAME=]FILE", help="A .npy, .npz or .safetensors file. Repeat it, in order."),
    ],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, or an earlier capture to replace.")],
    train: Annotated[bool, Option("--train", help="Run in train mode, and store the running statistics.")] = False,
    backward: Annotated[bool, Option("--backward", help="Store the loss, as `compare --backward` runs it.")] = False,
    label: Annotated[str | None, Option(metavar="FILE", help="The second argument of loss(output, label).")] = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda[:N]", help="Where the model runs. Default: where build() put it.")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="End a worker that takes longer over one step.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Show what the model and its framework print, and tracebacks.")
    ] = False,
) -> None:
    """Store one run of a model in a folder, which can then stand for that model on any machine.

    Exit status: 0 written, 2 an error.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.api import subject
        from onnxdiff.sides.inputs import read_inputs
        from onnxdiff.sides.mode import Mode
        from onnxdiff.stored.capturing import store_run

        if timeout is not None and not 0 < timeout < 1e9:
            raise OnnxdiffError(f"--timeout {timeout:g} is out of range. Give a positive number of seconds.")
        with showing_progress(verbose=verbose) as progress:
            summary = store_run(
                subject(model, device),
                read_inputs(inputs, label),
                output,
                mode=Mode(train, backward),
                timeout=timeout,
                verbose=verbose,
                progress=progress,
            )
        print(printable(summary))
