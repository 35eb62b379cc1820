"""`onnxdiff compare A B`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.status import EXIT_STATUS, reporting_errors
from onnxdiff.errors import OnnxdiffError


def compare(
    a: Annotated[str, Argument(metavar="A", help="A model: a .py file, folder or module; file.py:Name picks one.")],
    b: Annotated[str, Argument(metavar="B", help="The other model.")],
    inputs: Annotated[
        list[str],
        Option("--input", metavar="[NAME=]FILE", help="A .npy, .npz or .safetensors file. Repeat it, in order."),
    ],
    sync_weights: Annotated[bool, Option("--sync-weights", help="Copy B's weights into A first.")] = False,
    train: Annotated[bool, Option("--train", help="Run in train mode, and compare running statistics.")] = False,
    backward: Annotated[bool, Option("--backward", help="Compare gradients too.")] = False,
    steps: Annotated[int, Option(metavar="N", help="Compare N steps of optimizer(model). Implies --backward.")] = 0,
    label: Annotated[str | None, Option(metavar="FILE", help="The second argument of loss(output, label).")] = None,
    save_weights: Annotated[
        Path | None, Option(metavar="FILE", help="Write A's synced checkpoint, in its framework's format.")
    ] = None,
    save_onnx: Annotated[Path | None, Option(metavar="DIR", help="Write both models' ONNX graphs.")] = None,
    pair: Annotated[
        list[str] | None, Option(metavar="a.MODULE=b.MODULE", help="Pair two modules by hand. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave out the modules that match. Repeatable.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda[:N]", help="Where both models run. Default: where build() put them.")
    ] = None,
    device_a: Annotated[str | None, Option(metavar="DEVICE", help="Where A runs.")] = None,
    device_b: Annotated[str | None, Option(metavar="DEVICE", help="Where B runs.")] = None,
    every_region: Annotated[bool, Option("--all", help="Add a table of every region.")] = False,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="End a worker that takes longer over one step.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Show what the models and frameworks print, and tracebacks.")
    ] = False,
) -> None:
    """Compare two models, and name the cause of each difference.

    Exit status: 0 match, 1 mismatch, 2 an error, 3 inconclusive.
    """
    with reporting_errors(verbose=verbose):
        from onnxdiff.api import Comparison, subject
        from onnxdiff.files import replacing
        from onnxdiff.sides.inputs import read_inputs, split_input_option
        from onnxdiff.sides.mode import Mode

        if timeout is not None and not 0 < timeout < 1e9:
            raise OnnxdiffError(f"--timeout {timeout:g} is out of range. Give a positive number of seconds.")
        comparison = Comparison(
            subject(a, device_a or device),
            subject(b, device_b or device),
            read_inputs(inputs, label),
            mode=Mode(train, backward, steps),
            sync_weights=sync_weights,
            pairs=tuple(map(_split_pair, pair or ())),
            ignore=tuple(ignore or ()),
            save_onnx=save_onnx,
            save_weights=save_weights,
            timeout=timeout,
            verbose=verbose,
        )
        files = [*(split_input_option(option)[1] for option in inputs), *([Path(label).expanduser()] if label else [])]
        comparison.check(reports=[json_file] if json_file else [], input_files=files)
        with showing_progress(verbose=verbose) as progress:
            report = comparison.run(progress)

        from onnxdiff.report.terminal import print_report

        try:
            if json_file:
                with replacing(json_file) as draft:
                    draft.write_text(report.to_json(), encoding="utf-8", errors="backslashreplace")
        finally:
            print_report(report, every_region=every_region)
    raise Exit(EXIT_STATUS[report.verdict])


def _split_pair(option: str) -> tuple[str, str]:
    """`a.head=b.fc`, or `head=fc` for short."""
    left, equals, right = option.partition("=")
    if not (left and equals and right):
        raise OnnxdiffError(f"--pair {option} does not name two modules. Write it as in --pair a.head=b.fc.")
    return (left[2:], right[2:]) if left.startswith("a.") and right.startswith("b.") else (left, right)
