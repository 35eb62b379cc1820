"""Turn a command line into a request, run it, and deliver the report."""

import glob
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from onnxdiff.cli.progress import showing_progress
from onnxdiff.cli.random_input import with_random_inputs
from onnxdiff.cli.status import EXIT_STATUS
from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.skeleton import execute, report_of
from onnxdiff.core.files import shown_path, write_text
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.core.registry import converter_names
from onnxdiff.core.report import SIDES, ReportData
from onnxdiff.core.text import printable
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.terminal import print_report
from onnxdiff.storage.input_files import SUFFIXES, read_inputs, split_input_option
from onnxdiff.storage.logs import read_recorded

_VIEWS = {
    "json": "json_view:to_json",
    "junit": "junit:to_junit",
    "markdown": "markdown:to_markdown",
    "html": "page:render",
}


def run_command(command: Any, given: Mapping[str, Any]) -> int:
    """`given` has the flags' values by name. Gives the exit status."""
    report = deliver(request_of(command, given), given)
    return 0 if report is None else EXIT_STATUS[report.verdict]


def deliver(request: Request, given: Mapping[str, Any]) -> ReportData | None:
    """Run it, and show and write its report. A capture has none."""
    with showing_progress(verbose=request.options.verbose) as progress:
        result = execute(replace(request, progress=progress))
    if request.command == "capture":
        print(printable(result.notes[0].message))
        return None
    report = report_of(result)
    try:
        for flag, view in _VIEWS.items():
            if given[flag]:
                write_text(given[flag], resolve_name(f"onnxdiff.report.{view}")(report))
    finally:
        print_report(report, every_region=given["all"])
    if request.options.reproducers and report.findings:
        print(f"The reproducers are in {printable(str(request.options.reproducers))}, by finding.", file=sys.stderr)
    return report


def request_of(command: Any, given: Mapping[str, Any]) -> Request:
    given = defaultdict(lambda: None, given)
    pairs = [*map(_split_pair, given["pair"] or ())]
    details = bool(given["json"] or given["html"])
    options = Options.of({**given, "pairs": pairs, "weight_map": given["map"], "details": details})
    models = (given["a"], given["b"]) if command == "compare" else (given["model"],)
    subjects = {
        side: options.searched(model) if command == "search" else options.subject(side, model)
        for side, model in zip(SIDES, models, strict=False)
    }
    files, drawn, label = given["input"] or [], given["random_input"] or [], given["label"]
    if (seed := given["seed"] or 0) < 0:
        raise OnnxdiffError(f"--seed {seed} is out of range. Give 0 or more.")

    def read(*first: str) -> Inputs:
        return with_random_inputs(read_inputs([*first, *files], label), drawn, seed)

    # An absolute path cannot be taken for NAME=FILE.
    samples = {shown_path(file): plain(read(str(file.absolute()))) for file in _sample_files(given["each_input"] or ())}
    # A capture brings its inputs, and a reference that is missing has an error of its own.
    golden = options.reference
    brought = golden and not label and (golden.is_dir() or not (options.update_reference or golden.exists()))
    if not (
        files
        or drawn
        or samples
        or brought
        or (command == "search" and given["model"] in converter_names())
        or any(x.kind in ("capture", "series", "job", "log") for x in subjects.values())
    ):
        raise OnnxdiffError("The model needs an input. Give --input x.npy or --random-input 8x3x224x224.")
    sources = [split_input_option(option)[1] for option in (*files, label) if option]
    return Request(
        command,
        subjects,
        options,
        Inputs() if samples else read(),
        samples,
        read_recorded(given["observed"]) if given["observed"] else {},
        reports=[given[flag] for flag in _VIEWS if given[flag]],
        read=[*sources, *map(Path, samples), *filter(None, [given["observed"]])],
    )


def named_files(given: Mapping[str, Any]) -> list[Path]:
    """What the flags of `compare` name now, whether or not it exists."""
    files = [split_input_option(x)[1] for x in (*(given["input"] or ()), given["label"]) if x]
    for path in filter(None, map(given.get, ("weights_a", "weights_b", "map", "accept"))):
        files += [path, *path.glob("*")]
    for option in given["each_input"] or ():
        with suppress(OnnxdiffError):
            files += _sample_files([option])
    for name in (given["a"], given["b"]):
        files += [Path(name + ending).expanduser() for ending in ("", ".py", ".json", "/capture.json")]
    outputs = [x.absolute() for x in map(given.get, (*_VIEWS, "save_weights", "save_map", "patch")) if x]
    return [file for file in map(Path.absolute, files) if file not in outputs]


def _sample_files(options: Sequence[str]) -> list[Path]:
    """Each option is a file, a folder of files or a pattern."""
    files: list[Path] = []
    for option in options:
        path = Path(option).expanduser()
        if path.is_dir():
            found = sorted(each for each in path.iterdir() if each.suffix.lower() in SUFFIXES and each.name[0] != ".")
        else:
            found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not found:
            raise OnnxdiffError(f"--each-input {option} names no input file. Check it and the working directory.")
        files += found
    return list(dict.fromkeys(files))


def _split_pair(option: str) -> tuple[str, str]:
    """`a.head=b.fc`, or `head=fc` for short."""
    left, equals, right = option.partition("=")
    if not (left and equals and right):
        raise OnnxdiffError(f"--pair {option} does not name two modules. Write it as in --pair a.head=b.fc.")
    return (left[2:], right[2:]) if left.startswith("a.") and right.startswith("b.") else (left, right)
