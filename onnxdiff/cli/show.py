"""`onnxdiff show`: show a saved report again."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from onnxdiff.cli.status import reporting_errors
from onnxdiff.core.files import check_outputs, write_text
from onnxdiff.core.report import ReportData
from onnxdiff.core.text import printable
from onnxdiff.errors import OnnxdiffError


def show(
    report: Annotated[Path, Argument(metavar="REPORT", help="A report that --json wrote.")],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as one HTML page instead.")] = None,
    every_region: Annotated[bool, Option("--all", help="Add a table of every region.")] = False,
) -> None:
    """Show a saved report again, without running the models.

    Exit status: 0 whatever the report's verdict, 2 an error.
    """
    with reporting_errors(verbose=False):
        from onnxdiff.report.reading import read_report
        from onnxdiff.report.terminal import print_report

        check_outputs([html] if html else [], read=[report])
        found = read_report(report)
        if html:
            write_text(html, _page(found, report))
        if every_region or not html:
            print_report(found, every_region=every_region)
        else:
            echo(f"Wrote {printable(str(html))}.", err=True)


def _page(report: ReportData, path: Path) -> str:
    from onnxdiff.report.page import render

    try:
        return render(report)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # Reading checks every field but the details, whose form is the page's own.
        if report.details is None:
            raise
        raise OnnxdiffError(
            f'The "details" in {path} are damaged, or come from another version of onnxdiff. '
            "Write the report again, or remove that field."
        ) from error
