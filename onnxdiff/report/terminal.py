"""The report for a terminal: the answer, the findings, the notes, and then what was left out."""

import math
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from onnxdiff.core.grouping import grouped, numbered
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, Patch, RegionResult, ReportData, StepResult
from onnxdiff.core.text import counted, cut, listed, printable
from onnxdiff.report.quotes import Quote, quotes_of
from onnxdiff.report.tables import gap_sentence
from onnxdiff.report.wording import (
    doubts,
    headline,
    location,
    lone_parameters,
    main_place,
    place_name,
    port_remark,
    rule_remark,
    tried,
)

_VERDICT_STYLE = {"match": "bold green", "mismatch": "bold red", "inconclusive": "bold yellow"}
_MOST_LISTED = 6
_LONGEST_CODE = 240


@dataclass(frozen=True)
class _Line:
    text: Text
    indent: int = 0


def to_text(report: ReportData, *, every_region: bool = False) -> str:
    return "\n".join((" " * line.indent + line.text.plain).rstrip() for line in _lines(report, every_region))


def print_report(report: ReportData, *, every_region: bool = False) -> None:
    """In colour and wrapped on a terminal, and as `to_text` elsewhere."""
    if sys.stdout.isatty():
        console = Console(highlight=False)
        for line in _lines(report, every_region):
            console.print(Padding.indent(line.text, line.indent) if line.indent else line.text)
        return
    try:
        print(to_text(report, every_region=every_region), flush=True)
    except BrokenPipeError:  # as under `| head`, which must not change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _lines(report: ReportData, every_region: bool) -> Iterator[_Line]:
    yield from _head(report)
    for number, group in numbered(report.findings):
        yield from _entry(f"{number}.", group, "bold red", quotes_of(report, group[0]))
    for group in grouped(report.notes):
        yield from _entry("Note:", group, "bold cyan", {})
    if report.steps:
        yield from [_line(), *_steps(report.steps)]
    if closing := list(_closing(report)):
        yield from [_line(), *closing]
    if report.patch:
        yield from [_line(), *_patch(report.patch)]
    if every_region:
        yield from [_line(), *_table(report.regions)]


def _head(report: ReportData) -> Iterator[_Line]:
    yield _line((report.verdict.upper(), _VERDICT_STYLE[report.verdict]), f"  {headline(report)}")
    for name, side in report.sides.items():
        running_on = " ".join(side.environment.get(key, "?") for key in ("framework", "version", "device"))
        provider = side.environment.get("reference", "")
        on_gpu = provider and ("cuda" in running_on or not provider.startswith("CPU"))
        yield _line((f"{name}: {running_on}   {side.model}{f'   (reference: {provider})' if on_gpu else ''}", "dim"))
    if line := tried(report):
        yield _line((line, "dim"))


def _entry(label: str, group: Sequence[Finding], style: str, quotes: Mapping[str, Quote]) -> Iterator[_Line]:
    first, *others = group
    remarks: list[str] = [first.phase] if first.phase != "forward" else []
    remarks += [f"side {first.side}"] if first.side else []
    cause = f"{first.cause} ({', '.join(remarks)})" if remarks else first.cause
    yield _line()
    yield _line((f"{label} {cause:<12}", style), " ", (f"{_subject(first):<28}", "bold"), "   ", _locations(first))
    yield from _source(quotes)
    for paragraph in filter(None, [first.message, first.evidence]):
        yield from (_line(text, indent=3) for text in paragraph.split("\n"))
    if first.fix:
        yield _line(("Fix (verified): " if first.verified else "Fix: ", "green"), first.fix, indent=3)
    if remark := rule_remark(first):
        yield _line((remark, "dim"), indent=3)
    if others:
        yield _line(f"The same in {counted(len(others), 'more place')}:", indent=3)
        for other in others[:_MOST_LISTED]:
            yield _line((f"{_subject(other):<39}   {_locations(other)}", "dim"), indent=5)
        if len(others) > _MOST_LISTED:
            yield _line((f"and {len(others) - _MOST_LISTED} more, which the JSON report lists", "dim"), indent=5)


def _source(quotes: Mapping[str, Quote]) -> Iterator[_Line]:
    """Each side's own line, after the one that builds its layer."""
    width = max((len(str(number)) for quote in quotes.values() for number, _ in quote.lines), default=0)
    for side, quote in quotes.items():
        if quote.branches:
            yield _line((f"{side} {'':>{width}} | {quote.branches}", "dim"), indent=3)
        builder = () if quote.branches else quote.builders.items()
        for number, text in (*builder, *(line for line in quote.lines if line[0] == quote.place.line)):
            code = cut(text.strip().expandtabs(1), _LONGEST_CODE)
            yield _line((f"{side} {number:>{width}} | ", "dim"), (code, "cyan"), indent=3)


def _closing(report: ReportData) -> Iterator[_Line]:
    gaps = report.output_gaps
    if len(gaps) > _MOST_LISTED:
        gaps = (gaps[0], max(gaps[1:], key=lambda gap: math.inf if gap.largest is None else gap.largest))
    yield from (_line(f"{gap.name}: {gap_sentence(gap)}") for gap in gaps)
    if others := len(report.output_gaps) - len(gaps):
        yield _line(f"The other {others} outputs have no larger gap than that.")
    if remark := port_remark(report):
        yield _line(remark)
    agreeing = sum(region.result == "rounding" for region in report.regions)
    if agreeing:
        yield _line(f"{agreeing} of {counted(len(report.regions), 'region')} agree{'s' * (agreeing == 1)} to rounding.")
    unjudged: dict[str, list[str]] = {}
    for region in report.regions:
        if region.result == "not judged":
            unjudged.setdefault(region.reason or "no reason is known", []).append(_region_name(region))
    for reason, names in unjudged.items():
        yield _line(("Not judged: ", "yellow"), f"{listed(names)}: {reason}")
    if ignored := [_region_name(region) for region in report.regions if region.result == "ignored"]:
        yield _line(("Ignored: ", "yellow"), listed(ignored))
    for title, parameters in lone_parameters(report):
        yield _line((f"{title}: ", "yellow"), listed(parameters))
    if report.verdict == "inconclusive":
        yield _line("Nothing was found, but what could not be judged may hide a difference.")
        yield from (_line(line, indent=3) for line in doubts(report))


def _patch(patch: Patch) -> Iterator[_Line]:
    verdict = (patch.verdict.upper(), _VERDICT_STYLE[patch.verdict])
    if patch.edits:
        yield _line(f"{patch.file} has {counted(patch.edits, 'edit')}. With it the verdict is ", verdict, ".")
        command = ["patch", "-p1", "--binary", "-i", patch.file]
        if patch.folder != ".":
            command[-1:] = [os.path.abspath(patch.file), "-d", patch.folder]
        yield _line(f"Read it, and then apply it: {shlex.join(command)}")
    else:
        why = "No edit removed a finding" if patch.left else "There is nothing to fix"
        yield _line(f"{why}, so {patch.file} is empty.")
    if patch.left and patch.edits:
        yield _line("Left for you, by the lines of the patched files:")
        for first, *_ in grouped(patch.left):
            yield _line(f"{_subject(first)}   {_locations(first)}   {first.message.splitlines()[0]}".strip(), indent=3)
    if patch.left and patch.shared:
        yield _line(f"Not edited, since b loads them too: {listed(patch.shared)}.")
    if patch.exhausted:
        yield _line("The search stopped at its limit. Apply the patch, and run --patch again for more.")


def _steps(steps: Sequence[StepResult]) -> Iterator[_Line]:
    yield _line((f"{'step':<6}{'loss a':<16}{'loss b':<16}{'weight drift':<14}only rounding", "bold"))
    for each in steps:
        answer = {True: "yes", False: "no", None: "cannot tell"}[each.rounding]
        yield _line(f"{each.step:<6}{each.loss_a:<16.8g}{each.loss_b:<16.8g}{each.weight_drift:<14.2g}{answer}")


def _table(regions: Sequence[RegionResult]) -> Iterator[_Line]:
    rows = [["region", "result", "error/bound", "drift", "a", "b"]]
    for index, region in enumerate(regions):
        sizes = ["-" if size is None else f"{size:.2g}" for size in (region.excess, region.drift)]
        rows.append([str(index), region.result, *sizes, printable(_calls(region.a)), printable(_calls(region.b))])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        yield _line((text.rstrip(), "" if row[1] == "rounding" else "bold"))


def _calls(places: Sequence[Place]) -> str:
    if not places:
        return "-"
    return f"{place_name(places[0])}{f' +{len(places) - 1}' if len(places) > 1 else ''} {location(places[0])}".rstrip()


def _subject(finding: Finding) -> str:
    place = main_place(finding)
    return place_name(place) if place else ""


def _region_name(region: RegionResult) -> str:
    place = next(iter(region.a + region.b), None)
    return f"{place_name(place)} {location(place)}".rstrip() if place else "the outputs"


def _locations(finding: Finding) -> str:
    places = {"a": finding.a, "b": finding.b}
    return "   ".join(
        f"{side}: {location(place) or place_name(place)}" for side, place in places.items() if place is not None
    )


def _line(*parts: str | tuple[str, str], indent: int = 0) -> _Line:
    """Every piece of text passes through here, as text and never as markup."""
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return _Line(Text.assemble(*((printable(text), style) for text, style in styled)), indent)
