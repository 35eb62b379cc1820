"""`onnxdiff explain MODEL --observed FILE`"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxdiff.cli import options
from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors


def explain(
    model: options.Model,
    observed: Annotated[
        Path, Option(metavar="FILE", help="The recorded output: a .npy, .npz, .safetensors or reprod_log file.")
    ],
    inputs: options.InputFiles = None,
    random_inputs: options.RandomInputs = None,
    seed: options.Seed = 0,
    python: options.Python = None,
    allow: options.Allow = None,
    accept: options.Accept = None,
    every_region: options.EveryRegion = False,
    json_file: options.JsonFile = None,
    html_file: options.HtmlFile = None,
    junit_file: options.JunitFile = None,
    markdown_file: options.MarkdownFile = None,
    timeout: options.Timeout = None,
    verbose: options.Verbose = False,
) -> None:
    """Find which layers' reduced precision reproduces an output that was recorded anywhere.

    Exit status: 0 rounding accounts for it, 1 reduced precision or nothing does, 2 an error, 3 inconclusive.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.commands.explain_api import run_explain
        from onnxdiff.sides.subject import subject
        from onnxdiff.storage.logs import read_recorded

        options.check_timeout(timeout)
        found = subject(model, None, python=python)
        given = options.gather_inputs(inputs, random_inputs, seed, models=[found])
        arrays = read_recorded(observed)
        delivery = options.Delivery(allow, accept, json_file, junit_file, markdown_file, every_region, html_file)
        policy = delivery.prepare([observed, *options.files_read([found], inputs)])
        with showing_progress(verbose=verbose) as progress:
            report = run_explain(found, given, arrays, progress, timeout=timeout, verbose=verbose)
        status = delivery.deliver(policy.apply(report))
    raise Exit(status)
