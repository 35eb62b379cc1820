"""`onnxdiff compare A B`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnxdiff.cli import options
from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import reporting_errors
from onnxdiff.errors import OnnxdiffError


def compare(
    a: Annotated[str, Argument(metavar="A", help=options.MODEL_HELP)],
    b: Annotated[str, Argument(metavar="B", help="The other model. Two series or two reprod_log files work too.")],
    inputs: options.InputFiles = None,
    each_input: options.EachInput = None,
    random_inputs: options.RandomInputs = None,
    seed: options.Seed = 0,
    sync_weights: Annotated[bool, Option("--sync-weights", help="Copy B's weights into A first.")] = False,
    train: Annotated[bool, Option("--train", help="Run in train mode, and compare running statistics.")] = False,
    backward: Annotated[bool, Option("--backward", help="Compare gradients too.")] = False,
    steps: Annotated[int, Option(metavar="N", help="Compare N steps of optimizer(model). Implies --backward.")] = 0,
    label: options.Label = None,
    pair: Annotated[
        list[str] | None, Option(metavar="a.MODULE=b.MODULE", help="Pair two modules by hand. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave out the modules that match. Repeatable.")
    ] = None,
    only: options.Only = None,
    allow: options.Allow = None,
    accept: options.Accept = None,
    repeat: options.Repeat = 0,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda[:N]", help="Where both models run. Default: where build() put them.")
    ] = None,
    device_a: Annotated[str | None, Option(metavar="DEVICE", help="Where A runs.")] = None,
    device_b: Annotated[str | None, Option(metavar="DEVICE", help="Where B runs.")] = None,
    python_a: Annotated[str | None, Option(metavar="PYTHON", help="Another environment's interpreter for A.")] = None,
    python_b: Annotated[str | None, Option(metavar="PYTHON", help="Another environment's interpreter for B.")] = None,
    every_region: options.EveryRegion = False,
    json_file: options.JsonFile = None,
    html_file: options.HtmlFile = None,
    junit_file: options.JunitFile = None,
    markdown_file: options.MarkdownFile = None,
    reproducers: options.Reproducers = None,
    save_weights: Annotated[
        Path | None, Option(metavar="FILE", help="Write A's synced checkpoint, in its framework's format.")
    ] = None,
    save_onnx: Annotated[Path | None, Option(metavar="DIR", help="Write both models' ONNX graphs.")] = None,
    timeout: options.Timeout = None,
    verbose: options.Verbose = False,
) -> None:
    """Compare two models, and name the cause of each difference.

    Exit status: 0 match, 1 mismatch, 2 an error, 3 inconclusive.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.commands.plan import Comparison, Options
        from onnxdiff.core.inputs import Inputs
        from onnxdiff.core.mode import Mode
        from onnxdiff.sides.subject import subject

        options.check_timeout(timeout)
        models = subject(a, device_a or device, python=python_a), subject(b, device_b or device, python=python_b)
        samples = options.gather_samples(each_input, inputs, random_inputs, seed, label)
        given = Inputs() if samples else options.gather_inputs(inputs, random_inputs, seed, label, models=models)
        delivery = options.Delivery(
            allow, accept, json_file, junit_file, markdown_file, every_region, html_file, reproducers
        )
        read = [*options.files_read(models, [*(inputs or ()), label]), *map(Path, samples), *filter(None, [accept])]
        chosen = Options(
            sync_weights=sync_weights,
            pairs=tuple(map(_split_pair, pair or ())),
            ignore=tuple(ignore or ()),
            only=tuple(only or ()),
            mode=Mode(train, backward, steps),
            repeat=repeat,
            save_onnx=save_onnx,
            save_weights=save_weights,
            reproducers=reproducers,
            details=bool(json_file or html_file),
            policy=delivery.prepare(read) if allow or accept else None,
        )
        comparison = Comparison(*models, given, chosen, samples, timeout, verbose)
        comparison.check(reports=delivery.files, read=read)
        with showing_progress(verbose=verbose) as progress:
            report = comparison.run(progress)
        status = delivery.deliver(report)
    raise Exit(status)


def _split_pair(option: str) -> tuple[str, str]:
    """`a.head=b.fc`, or `head=fc` for short."""
    left, equals, right = option.partition("=")
    if not (left and equals and right):
        raise OnnxdiffError(f"--pair {option} does not name two modules. Write it as in --pair a.head=b.fc.")
    return (left[2:], right[2:]) if left.startswith("a.") and right.startswith("b.") else (left, right)
