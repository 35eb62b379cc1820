"""What the HTML page shows beyond the findings. It is strict JSON, and only the page reads it.

Each function gives some keys of `Report.details`, and the page does without any that are missing.
"""

import linecache
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import dedent
from typing import Any

from onnxdiff.capture.records import Call, Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import SIDES, Bench
from onnxdiff.judge.blame import line_up
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.randomness import draws_freely
from onnxdiff.match.regions import Region
from onnxdiff.report.grouping import grouped
from onnxdiff.report.model import Finding, SideName
from onnxdiff.report.page.places import source_key
from onnxdiff.report.profile import bounded_profile, sampled_profile
from onnxdiff.vocabulary.arguments import meanings

_MOST_EVALUATED = 64
_CONTEXT = 2
_LONGEST_LINE = 240
_LONGEST_ARGUMENT = 120

_Stated = tuple[tuple[str, str], ...]


def region_details(bench: Bench, judgement: Judgement) -> dict[str, Any]:
    """`regions` runs parallel to the report's, and their calls point into `arguments`. The sides must still be open."""
    position = _positions(bench, judgement)
    evaluated = _worth_evaluating(judgement)
    arguments: dict[_Stated, int] = {}

    def call_details(side: SideName, call: Call) -> dict[str, Any]:
        audit = bench.sides[side].audits[call.index]
        return {
            "arguments": arguments.setdefault(_stated(call), len(arguments)),
            "audit": audit.result,
            "excess": _number(audit.excess),
            **({"detail": audit.detail} if audit.detail else {}),
        }

    def side_details(side: SideName, region: Region) -> dict[str, Any]:
        cone = region.cone(side)
        value = bench.sides[side].capture.values[cone.output]
        return {
            "feeds": sorted({position[source] for source in cone.feeds.values() if source in position}),
            "value": f"{value.dtype} {list(value.shape)}",
            "calls": [call_details(side, call) for call in cone.calls],
        }

    regions = [
        {
            **{side: side_details(side, region) for side in SIDES},
            "twins": _twins(bench, region),
            "error": _error(bench, judgement, region, on_equal_input=region.index in evaluated),
        }
        for region in (bench.regions[index] for index in position)
    ]
    places = [*_places([*judgement.findings, *judgement.notes]), *_lone_outputs(bench)]
    return {"regions": regions, "arguments": [dict(stated) for stated in arguments], "sources": _sources(places)}


def source_details(findings: Iterable[Finding]) -> dict[str, Any]:
    """The source lines alone, for a report of one model."""
    return {"sources": _sources(_places(findings))}


def training_details(
    bench: Bench, judgement: Judgement, excess: Mapping[int, float], drift: Mapping[int, float], updates: Sequence[float]
) -> dict[str, Any]:
    """By the matcher's indexes: each region's gradient error on equal input, as a multiple of its bound, and the
    relative gap between the whole models' gradients of its weights. `updates` has such a multiple for each step.
    """
    shown = _positions(bench, judgement) if excess or drift else {}
    return {
        "gradients": [[_number(excess.get(index)), _number(drift.get(index))] for index in shown],
        "updates": [_number(each) for each in updates],
    }


def _positions(bench: Bench, judgement: Judgement) -> dict[int, int]:
    """From the matcher's indexes to the report's, which skip the models' inputs."""
    shown = [r.index for r in bench.regions if not r.is_input or r.index in judgement.rulings.faults]
    return {index: position for position, index in enumerate(shown)}


def _worth_evaluating(judgement: Judgement) -> set[int]:
    """One fault can repeat in every layer, so the first of each kind comes before any repeat."""
    faults = judgement.rulings.faults
    firsts = [group[0].region for group in grouped(judgement.findings) if group[0].region in faults]
    return {index for index in list(dict.fromkeys([*firsts, *faults]))[:_MOST_EVALUATED] if index is not None}


def _error(bench: Bench, judgement: Judgement, region: Region, *, on_equal_input: bool) -> dict[str, Any] | None:
    """None where the two values cannot be held against each other element by element."""
    a, b = (bench.recorded(region, side) for side in SIDES)
    if a.shape != region.layout.shape or a.size != b.size or not a.size:
        return None
    if on_equal_input and not draws_freely(region):
        setup = judgement.setup
        if judgement.rulings.faults[region.index].cause in ("kernel", "precision"):
            setup = replace(setup, values="native")
        try:
            x, y = (bench.result(region, side, setup) for side in SIDES)
        except NotEvaluable:
            pass
        else:
            if x.shape == a.shape and y.value.size == a.size:
                return bounded_profile(x, y.rearranged(region.layout.to_a))
    return sampled_profile(a, b, region.layout)


def _twins(bench: Bench, region: Region) -> list[dict[str, Any]]:
    """The calls that are one operation, by their position in the region, and the arguments in which they differ."""
    a, b = ({call.index: position for position, call in enumerate(region.cone(side).calls)} for side in SIDES)
    return [
        {"a": a[twins.a.index], "b": b[twins.b.index], "differing": [each.meaning for each in twins.differences]}
        for twins in line_up(bench, region).twins
    ]


def _stated(call: Call) -> _Stated:
    """Each argument in its framework's words, under the meaning that both frameworks share."""
    return tuple((meaning, _cut(str(stated), _LONGEST_ARGUMENT)) for meaning, stated in meanings(call).items())


def _places(findings: Iterable[Finding]) -> Iterator[tuple[SideName, Place]]:
    return ((side, place) for finding in findings for side in SIDES if (place := getattr(finding, side)))


def _lone_outputs(bench: Bench) -> Iterator[tuple[SideName, Place]]:
    """An output that only one side returns is a finding too, though no region holds it."""
    for side, graph in bench.graphs.items():
        for value in graph.capture.outputs.values():
            if value not in graph.outputs and value in graph.producer:
                yield side, graph.producer[value].place


def _sources(places: Iterable[tuple[SideName, Place]]) -> dict[str, dict[str, Any]]:
    sources = {}
    for side, place in places:
        if place.file and place.line:
            linecache.checkcache(place.file)
            lines = linecache.getlines(place.file)
            if place.line <= len(lines):
                first = max(place.line - _CONTEXT, 1)
                text = dedent("".join(lines[first - 1 : place.line + _CONTEXT])).rstrip().split("\n")
                sources[source_key(side, place)] = {"first": first, "lines": [_cut(x, _LONGEST_LINE) for x in text]}
    return sources


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def _number(number: float | None) -> float | str | None:
    return None if number is None else float(f"{number:.4g}") if math.isfinite(number) else str(float(number))
