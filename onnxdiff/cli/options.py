"""The options that several commands share, and what is done with them before and after a run."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onnxdiff.cli.status import EXIT_STATUS
from onnxdiff.core.files import check_outputs, replacing
from onnxdiff.core.text import printable
from onnxdiff.errors import OnnxdiffError

if TYPE_CHECKING:
    from onnxdiff.commands.acceptance.policy import Policy
    from onnxdiff.commands.samples import Samples
    from onnxdiff.core.inputs import Inputs
    from onnxdiff.core.report import Report
    from onnxdiff.sides.subject import Subject

MODEL_HELP = "A .py file, folder or module (file.py:Name picks one), a capture, or an .onnx, .pt2 or Paddle .json file."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
InputFiles = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]FILE", help="A .npy, .npz or .safetensors file. Repeat it, in order."),
]
RandomInputs = Annotated[
    list[str] | None,
    Option(
        "--random-input",
        metavar="[NAME=]SHAPE[:DTYPE[:LOW..HIGH]]",
        help="A seeded input, as in 8x3x224x224 or 2x16:int64:0..999. These follow the --input files.",
    ),
]
EachInput = Annotated[
    list[str] | None,
    Option(
        "--each-input",
        metavar="FILE|DIR|'PATTERN'",
        help="Run once on each of these files, and give one report. Any --input follows as further arguments.",
    ),
]
Label = Annotated[str | None, Option("--label", metavar="FILE", help="The second argument of loss(output, label).")]
Python = Annotated[
    str | None, Option("--python", metavar="PYTHON", help="Run the model under another environment's interpreter.")
]
Only = Annotated[
    list[str] | None, Option("--only", metavar="PATTERN", help="Judge only the modules that match. Repeatable.")
]
Repeat = Annotated[int, Option("--repeat", metavar="N", help="Run each call N more times, and find those that vary.")]
Reproducers = Annotated[
    Path | None, Option("--reproducers", metavar="DIR", help="Write a small script for each finding.")
]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one HTML page.")]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, help="The seed of --random-input.")]
Device = Annotated[
    str | None, Option("--device", metavar="cpu|cuda[:N]", help="Where the model runs. Default: where build() put it.")
]
Allow = Annotated[
    list[str] | None, Option("--allow", metavar="CAUSE", help="Report findings of this cause as notes. Repeatable.")
]
Accept = Annotated[
    Path | None, Option("--accept", metavar="FILE", help="Accepted differences, as `onnxdiff accept` writes them.")
]
EveryRegion = Annotated[bool, Option("--all", help="Add a table of every region.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")]
JunitFile = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write the report as JUnit XML.")]
MarkdownFile = Annotated[Path | None, Option("--markdown", metavar="FILE", help="Write a summary for a pull request.")]
Timeout = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="End a worker that takes longer over one step.")
]
Verbose = Annotated[bool, Option("--verbose", help="Show what the models and frameworks print, and tracebacks.")]


def gather_inputs(
    files: Sequence[str] | None,
    random: Sequence[str] | None,
    seed: int,
    label: str | None = None,
    *,
    models: Sequence["Subject"] = (),
) -> "Inputs":
    """None are needed where one of the `models` brings its own."""
    from onnxdiff.cli.random_input import with_random_inputs
    from onnxdiff.core.inputs import read_inputs

    if not files and not random and not any(each.kind in ("capture", "series", "log") for each in models):
        raise OnnxdiffError("The model needs an input. Give --input x.npy or --random-input 8x3x224x224.")
    return with_random_inputs(read_inputs(files or (), label), random or (), seed)


def gather_samples(
    each: Sequence[str] | None,
    files: Sequence[str] | None,
    random: Sequence[str] | None,
    seed: int,
    label: str | None = None,
) -> "Samples":
    from onnxdiff.commands.samples import read_samples, sample_files

    # An absolute path cannot be taken for NAME=FILE.
    return read_samples(
        sample_files(each or ()),
        lambda file: gather_inputs([str(file.absolute()), *(files or ())], random, seed, label),
    )


def files_read(models: Sequence["Subject"], inputs: Iterable[str | None] | None) -> list[Path]:
    """The files that no output may overwrite."""
    from onnxdiff.core.inputs import split_input_option

    sources = [file for each in models for file in each.files]
    return [*sources, *(split_input_option(option)[1] for option in inputs or () if option)]


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 < timeout < 1e9:
        raise OnnxdiffError(f"--timeout {timeout:g} is out of range. Give a positive number of seconds.")


@dataclass(frozen=True)
class Delivery:
    """What becomes of a report: `prepare` before the long work, and `deliver` after it."""

    allow: Sequence[str] | None = None
    accept: Path | None = None
    json: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None
    every_region: bool = False
    html: Path | None = None
    reproducers: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.json, self.junit, self.markdown, self.html) if path]

    def prepare(self, read: Sequence[Path]) -> "Policy":
        from onnxdiff.commands.acceptance.policy import read_policy

        check_outputs(self.files, read=[*read, *filter(None, [self.accept])])
        return read_policy(self.allow or (), self.accept)

    def deliver(self, report: "Report") -> int:
        """Write and print the report, and give the exit status."""
        from onnxdiff.report.terminal import print_report

        views = {
            "json_view:to_json": self.json,
            "junit:to_junit": self.junit,
            "markdown:to_markdown": self.markdown,
            "page:render": self.html,
        }
        try:
            for view, path in views.items():
                if path:
                    text = resolve_name(f"onnxdiff.report.{view}")(report)
                    with replacing(path) as draft:
                        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        finally:
            print_report(report, every_region=self.every_region)
        if self.reproducers and report.findings:
            print(f"The reproducers are in {printable(str(self.reproducers))}, by finding.", file=sys.stderr)
        return EXIT_STATUS[report.verdict]
