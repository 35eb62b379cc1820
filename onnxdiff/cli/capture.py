"""`onnxdiff capture MODEL`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxdiff.cli import options
from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors
from onnxdiff.core.text import printable


def capture(
    model: options.Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, or an earlier capture to replace.")],
    inputs: options.InputFiles = None,
    random_inputs: options.RandomInputs = None,
    seed: options.Seed = 0,
    train: Annotated[bool, Option("--train", help="Run in train mode, and store the running statistics.")] = False,
    backward: Annotated[bool, Option("--backward", help="Store the loss, as `compare --backward` runs it.")] = False,
    steps: Annotated[int, Option(metavar="N", help="Store a series: N steps of optimizer(model).")] = 0,
    label: options.Label = None,
    device: options.Device = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    verbose: options.Verbose = False,
) -> None:
    """Store one run of a model in a folder, which can then stand for that model on any machine.

    Exit status: 0 written, 2 an error.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.commands.capture import store_run
        from onnxdiff.core.mode import Mode
        from onnxdiff.sides.subject import subject

        options.check_timeout(timeout)
        found = subject(model, device, python=python)
        given = options.gather_inputs(inputs, random_inputs, seed, label, models=[found])
        with showing_progress(verbose=verbose) as progress:
            mode = Mode(train, backward, steps)
            summary = store_run(found, given, output, mode=mode, timeout=timeout, verbose=verbose, progress=progress)
        print(printable(summary))
