"""`onnxdiff check MODEL`"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxdiff.cli import options
from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors


def check(
    model: options.Model,
    inputs: options.InputFiles = None,
    each_input: options.EachInput = None,
    random_inputs: options.RandomInputs = None,
    seed: options.Seed = 0,
    train: Annotated[bool, Option("--train", help="Run in train mode, and check running statistics too.")] = False,
    backward: Annotated[bool, Option("--backward", help="Check each call's gradient too.")] = False,
    label: options.Label = None,
    reference: Annotated[
        Path | None, Option(metavar="DIR|FILE.onnx", help="Also compare with this golden run.")
    ] = None,
    update_reference: Annotated[
        bool, Option("--update-reference", help="Write this run as the --reference, instead of comparing.")
    ] = False,
    compiled: Annotated[bool, Option("--compiled", help="Also hold the compiled model against the eager one.")] = False,
    backend: Annotated[str | None, Option(metavar="NAME", help="The compiler backend of --compiled.")] = None,
    repeat: options.Repeat = 0,
    only: options.Only = None,
    allow: options.Allow = None,
    accept: options.Accept = None,
    device: options.Device = None,
    python: options.Python = None,
    every_region: options.EveryRegion = False,
    json_file: options.JsonFile = None,
    html_file: options.HtmlFile = None,
    junit_file: options.JunitFile = None,
    markdown_file: options.MarkdownFile = None,
    reproducers: options.Reproducers = None,
    timeout: options.Timeout = None,
    verbose: options.Verbose = False,
) -> None:
    """Hold every call of one model against ONNX Runtime and float64.

    Exit status: 0 match, 1 mismatch, 2 an error, 3 inconclusive.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.commands.check_plan import Check
        from onnxdiff.core.inputs import Inputs
        from onnxdiff.core.mode import Mode
        from onnxdiff.sides.subject import subject

        options.check_timeout(timeout)
        found = subject(model, device, python=python)
        samples = options.gather_samples(each_input, inputs, random_inputs, seed, label)
        # A capture lends its inputs, and a reference that is missing has an error of its own.
        lends = reference and (reference.is_dir() or not (update_reference or reference.exists()))
        shared = lends and not (inputs or random_inputs or label)
        given = (
            Inputs() if samples or shared else options.gather_inputs(inputs, random_inputs, seed, label, models=[found])
        )
        delivery = options.Delivery(
            allow, accept, json_file, junit_file, markdown_file, every_region, html_file, reproducers
        )
        read = [*options.files_read([found], [*(inputs or ()), label]), *map(Path, samples)]
        plan = Check(
            found,
            given,
            delivery.prepare(read),
            mode=Mode(train, backward),
            reference=reference,
            update_reference=update_reference,
            compiled=compiled,
            backend=backend,
            repeat=repeat,
            only=tuple(only or ()),
            reproducers=reproducers,
            samples=samples,
            timeout=timeout,
            verbose=verbose,
        )
        plan.refuse_mistakes(reports=delivery.files, read=read)
        with showing_progress(verbose=verbose) as progress:
            report = plan.run(progress)
        status = delivery.deliver(report)
    raise Exit(status)
