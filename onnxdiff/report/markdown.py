"""The report as a summary for a pull request."""

import re
from collections.abc import Iterator, Sequence

from onnxdiff.core.grouping import grouped
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.core.text import listed, printable
from onnxdiff.report.tables import Table, gap_tables, step_table
from onnxdiff.report.wording import (
    cause_in_phase,
    headline,
    locations,
    main_place,
    paragraphs,
    place_name,
    port_remark,
    tried,
    unknown_by_reason,
)

# A comment on GitHub holds 65,536 characters.
_MOST_GROUPS = 20
_MOST_ROWS = 100


def to_markdown(report: ReportData) -> str:
    blocks = [f"### onnxdiff: {report.verdict}", f"{headline(report).capitalize()}. {tried(report) or ''}".strip()]
    for name, side in report.sides.items():
        running_on = " ".join(side.environment.get(key, "") for key in ("framework", "version", "device"))
        blocks.append(f"**{name}**: {_code(side.model)}, {_text(running_on.strip())}")
    blocks += [*_entries(report.findings), *filter(None, [port_remark(report)])]
    if skipped := [next(iter(r.a + r.b), None) for r in report.regions if r.result == "not judged"]:
        blocks.append(f"**Not judged:** {_listed([place_name(place) for place in skipped])}")
    for reason, names in list(unknown_by_reason(report).items())[:_MOST_GROUPS]:
        blocks.append(f"**Unknown:** {_listed(names)}: {_text(reason)}")
    blocks += [block for table in (*gap_tables(report), step_table(report)) if table.rows for block in _table(table)]
    if report.notes:
        blocks += [f"<details><summary>Notes ({len(report.notes)})</summary>", *_entries(report.notes), "</details>"]
    return "\n\n".join(blocks) + "\n"


def _entries(findings: Sequence[Finding]) -> Iterator[str]:
    groups = grouped(findings)
    for first, *others in groups[:_MOST_GROUPS]:
        place = main_place(first)
        head = f"**{cause_in_phase(first)}**" + (f" in {_code(place_name(place))}" if place else "")
        lines = [", ".join([head, *map(_code, locations(first))]), *map(_text, paragraphs(first))]
        if others:
            lines.append(f"The same in {_listed([place_name(main_place(other)) for other in others])}")
        yield "- " + "\\\n  ".join(filter(None, lines))
    if len(groups) > _MOST_GROUPS:
        yield f"The JSON report has {sum(map(len, groups[_MOST_GROUPS:]))} more."


def table_text(table: Table, most_rows: int | None = None) -> str:
    # A bar ends a cell even inside code.
    rows = [(_code(name).replace("|", r"\|"), *cells) for name, *cells in table.rows[:most_rows]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [table.header, ("---",) * len(table.header), *rows])


def _table(table: Table) -> Iterator[str]:
    yield f"**{table.title}**"
    yield table_text(table, _MOST_ROWS)
    if len(table.rows) > _MOST_ROWS:
        yield f"The JSON report has {len(table.rows) - _MOST_ROWS} more rows."


def _listed(names: Sequence[str]) -> str:
    return listed([*map(_code, names)])


def _text(text: str) -> str:
    """Text that makes no markup, whether inside a line or at its start."""
    return re.sub(r"[\\`*_\[\]<>&|~$#@!]|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", printable(text).strip())


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{printable(text)}{space}{fence}"
