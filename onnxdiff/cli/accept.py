"""`onnxdiff accept`: write a report's findings into a file of accepted differences."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxdiff.cli.status import reporting_errors
from onnxdiff.core.files import check_outputs, write_text
from onnxdiff.core.text import counted, printable


def accept(
    report: Annotated[Path, Argument(metavar="REPORT", help="A report that --json wrote.")],
    output: Annotated[Path, Option(metavar="FILE", help="The TOML file to write or extend, for --accept.")],
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why the new entries are acceptable.")] = None,
) -> None:
    """Accept a report's findings, so that only new or grown ones fail a run. Existing reasons are kept."""
    with reporting_errors(verbose=False):
        from onnxdiff.commands.acceptance.toml_file import extended
        from onnxdiff.report.reading import read_report

        check_outputs([output], read=[report])
        found = read_report(report)
        write_text(output, extended(output, found, reason))
        count = len(found.findings)
        advice = " Give each new entry its reason." if count and not reason else ""
        print(f"{printable(str(output))} accepts the report's {counted(count, 'finding')}.{advice}")
