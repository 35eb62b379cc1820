"""The `onnxdiff` command. Nothing heavy is imported until a subcommand runs."""

import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

import onnxdiff
from onnxdiff.cli.accept import accept
from onnxdiff.cli.capture import capture
from onnxdiff.cli.check import check
from onnxdiff.cli.compare import compare
from onnxdiff.cli.explain import explain
from onnxdiff.cli.show import show

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (compare, check, capture, explain, show, accept):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxdiff {onnxdiff.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find where a PaddlePaddle model and a PyTorch model differ, whose fault it is and how to fix it."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # NumPy's idle threads would otherwise spin on the cores that the workers need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # A CI job that is cancelled gets this signal, and should clean up as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The collector's default pace suits no program that keeps nearly all the objects that it makes.
    gc.set_threshold(20_000)
    app(prog_name="onnxdiff")
