"""The `onnxdiff` command. Nothing heavy is imported until a subcommand runs."""

import gc
import io
import os
import signal
import sys
from inspect import Signature
from typing import Annotated, Any

import typer

import onnxdiff
from onnxdiff.cli.accept import accept
from onnxdiff.cli.convert import convert
from onnxdiff.cli.flags import flags_of
from onnxdiff.cli.record import record
from onnxdiff.cli.show import show
from onnxdiff.cli.status import reporting_errors

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_STATUS = "Exit status: 0 match, 1 mismatch, 2 an error, 3 inconclusive."
_HELP = {
    "compare": f"Compare two models, and name the cause of each difference.\n\n{_STATUS}",
    "check": f"Hold every call of one model against ONNX Runtime and float64.\n\n{_STATUS}",
    "capture": "Store one run of a model in a folder, which can then stand for that model on any machine.\n\n"
    "Exit status: 0 written, 2 an error.",
    "explain": "Find which layers' reduced precision reproduces an output that was recorded anywhere.\n\n"
    "Exit status: 0 rounding accounts for it, 1 reduced precision or nothing does, 2 an error, 3 inconclusive.",
    "search": "Search a framework, or the calls of a model, for defects of the framework itself.\n\n"
    "Exit status: 0 no new defect, 1 a defect, 2 an error, 3 stopped early or nothing ran.",
}


def _add_command(name: str) -> None:
    def command(**given: Any) -> None:
        with reporting_errors(verbose=given["verbose"]):
            from onnxdiff.cli.run import run_command  # `--help` need not wait for NumPy.

            if given.get("watch"):
                from onnxdiff.cli.watch import watch

                watch(given)
            status = run_command(name, given)
        raise typer.Exit(status)

    parameters = [flag.parameter for flag in flags_of(name)]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command(name, help=_HELP[name])(command)


for _name in _HELP:
    _add_command(_name)
app.command()(record)
app.command()(convert)
app.command()(show)
app.command()(accept)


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
    # So should a run whose terminal closes, unless nohup keeps it going.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # The collector's default pace suits no program that keeps nearly all the objects that it makes.
    gc.set_threshold(20_000)
    app(prog_name="onnxdiff")
