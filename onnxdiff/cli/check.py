"""`onnxdiff check MODEL`"""

from typer import Exit

from onnxdiff.cli import options
from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors


def check(
    model: options.Model,
    inputs: options.InputFiles = None,
    random_inputs: options.RandomInputs = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    allow: options.Allow = None,
    accept: options.Accept = None,
    every_region: options.EveryRegion = False,
    json_file: options.JsonFile = None,
    junit_file: options.JunitFile = None,
    markdown_file: options.MarkdownFile = None,
    timeout: options.Timeout = None,
    verbose: options.Verbose = False,
) -> None:
    """Hold every call of one model against ONNX Runtime and float64.

    Exit status: 0 match, 1 mismatch, 2 an error, 3 inconclusive.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.api import subject
        from onnxdiff.checking.api import run_check

        options.check_timeout(timeout)
        found, given = subject(model, device), options.gather_inputs(inputs, random_inputs, seed)
        delivery = options.Delivery(allow, accept, json_file, junit_file, markdown_file, every_region)
        policy = delivery.prepare(options.files_read([found], inputs))
        with showing_progress(verbose=verbose) as progress:
            report = run_check(found, given, progress, timeout=timeout, verbose=verbose)
        status = delivery.deliver(policy.apply(report))
    raise Exit(status)
