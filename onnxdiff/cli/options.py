"""The options that several commands share, and what is done with them before and after a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onnxdiff.cli.status import EXIT_STATUS
from onnxdiff.errors import OnnxdiffError
from onnxdiff.files import check_outputs, replacing

if TYPE_CHECKING:
    from onnxdiff.acceptance.policy import Policy
    from onnxdiff.report.model import Report
    from onnxdiff.sides.inputs import Inputs
    from onnxdiff.sides.opening import Subject

Model = Annotated[str, Argument(metavar="MODEL", help="A .py file, folder or module; file.py:Name picks one.")]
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


def gather_inputs(files: Sequence[str] | None, random: Sequence[str] | None, seed: int) -> "Inputs":
    from onnxdiff.cli.random_input import with_random_inputs
    from onnxdiff.sides.inputs import read_inputs

    if not files and not random:
        raise OnnxdiffError("The model needs an input. Give --input x.npy or --random-input 8x3x224x224.")
    return with_random_inputs(read_inputs(files or ()), random or (), seed)


def files_read(models: Sequence["Subject"], inputs: Sequence[str] | None) -> list[Path]:
    """The files that no output may overwrite."""
    from onnxdiff.sides.inputs import split_input_option
    from onnxdiff.sides.names import ModelSource

    sources = [each.model.file for each in models if isinstance(each.model, ModelSource) and each.model.file]
    return [*sources, *(split_input_option(option)[1] for option in inputs or ())]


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

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.json, self.junit, self.markdown) if path]

    def prepare(self, read: Sequence[Path]) -> "Policy":
        from onnxdiff.acceptance.policy import read_policy

        check_outputs(self.files, read=[*read, *filter(None, [self.accept])])
        return read_policy(self.allow or (), self.accept)

    def deliver(self, report: "Report") -> int:
        """Write and print the report, and give the exit status."""
        from onnxdiff.report.json_view import to_json
        from onnxdiff.report.junit import to_junit
        from onnxdiff.report.markdown import to_markdown
        from onnxdiff.report.terminal import print_report

        try:
            for path, view in [(self.json, to_json), (self.junit, to_junit), (self.markdown, to_markdown)]:
                if path:
                    with replacing(path) as draft:
                        draft.write_text(view(report), encoding="utf-8", errors="backslashreplace")
        finally:
            print_report(report, every_region=self.every_region)
        return EXIT_STATUS[report.verdict]
