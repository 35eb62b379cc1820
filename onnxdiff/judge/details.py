"""What the HTML page shows beyond the findings. It is strict JSON, and only the page reads it.

The page does without any key of `Report.details` that is missing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from onnxdiff.core.arguments import meanings
from onnxdiff.core.capture import Call
from onnxdiff.core.encoding import cut, short_number
from onnxdiff.core.grouping import grouped
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import Finding, SideName, TrainingErrors
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import align_calls
from onnxdiff.judge.error_profile import bounded_profile, sampled_profile
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.model_pair import SIDES, ModelPair
from onnxdiff.judge.randomness import draws_freely
from onnxdiff.judge.sources import quoted_sources

_MOST_KINDS, _MOST_REPEATS, _ELEMENTS_OF_REPEATS = 16, 48, 1 << 20
_LONGEST_ARGUMENT = 120

_Stated = tuple[tuple[str, str], ...]


def region_details(models: ModelPair, judgement: Judgement) -> dict[str, Any]:
    """`regions` runs parallel to the report's, and their calls point into `arguments`. The sides must still be open."""
    position = _positions(models, judgement)
    evaluated = _worth_evaluating(models, judgement)
    arguments: dict[_Stated, int] = {}

    def call_details(side: SideName, call: Call) -> dict[str, Any]:
        audit = models.sides[side].audits[call.index]
        return {
            "arguments": arguments.setdefault(_stated(call), len(arguments)),
            "excess": short_number(audit.excess),
            **({} if audit.result == "clean" else {"audit": audit.result, "detail": audit.detail}),
        }

    def side_details(side: SideName, region: Region) -> dict[str, Any]:
        subgraph = region.subgraph(side)
        value = models.sides[side].capture.values[subgraph.output]
        return {
            "feeds": sorted({position[source] for source in subgraph.feeds.values() if source in position}),
            "value": f"{value.dtype} {list(value.shape)}",
            "calls": [call_details(side, call) for call in subgraph.calls],
        }

    regions = [
        {
            **{side: side_details(side, region) for side in SIDES},
            "twins": _call_pairs(models, region),
            "error": _error(models, judgement, region, on_equal_input=region.index in evaluated),
        }
        for region in (models.regions[index] for index in position)
    ]
    remarks = [(side, x.place) for side in SIDES for x in models.sides[side].capture.remarks if x.place]
    places = [*_places([*judgement.findings, *judgement.notes]), *_lone_outputs(models), *remarks]
    return {
        "regions": regions,
        "arguments": [dict(stated) for stated in arguments],
        # A capture names files of another time or machine. What lies under those names here is not its code.
        "sources": quoted_sources((side, place) for side, place in places if models.sides[side].replay),
        **_training_details(judgement.training, position),
    }


def source_details(findings: Iterable[Finding]) -> dict[str, Any]:
    """The source lines alone, for a report of one live model."""
    return {"sources": quoted_sources(_places(findings))}


def _training_details(errors: TrainingErrors, shown: Iterable[int]) -> dict[str, Any]:
    excess, drift = errors.gradient_excess, errors.gradient_drift
    return {
        "gradients": [
            [short_number(excess.get(index)), short_number(drift.get(index))] for index in shown if excess or drift
        ],
        "updates": [short_number(each) for each in errors.update_excess],
    }


def _positions(models: ModelPair, judgement: Judgement) -> dict[int, int]:
    """From the matcher's indexes to the report's, which skip the models' inputs."""
    shown = [r.index for r in models.regions if not r.is_input or r.index in judgement.states.faults]
    return {index: position for position, index in enumerate(shown)}


def _worth_evaluating(models: ModelPair, judgement: Judgement) -> set[int]:
    """The first fault of each kind. One fault can repeat in every layer, so repeats count only while they are small."""
    faults = judgement.states.faults
    firsts = [index for group in grouped(judgement.findings) if (index := group[0].region) in faults][:_MOST_KINDS]
    repeats = [index for index in faults if index not in firsts][:_MOST_REPEATS]
    sizes = accumulate(models.recorded(models.regions[index], "b").size for index in repeats)
    small = [index for index, size in zip(repeats, sizes, strict=True) if size <= _ELEMENTS_OF_REPEATS]
    return {index for index in (*firsts, *small) if index is not None}


def _error(models: ModelPair, judgement: Judgement, region: Region, *, on_equal_input: bool) -> dict[str, Any] | None:
    """None where the two values cannot be held against each other element by element."""
    a, b = (models.recorded(region, side) for side in SIDES)
    if a.shape != region.layout.shape or a.size != b.size or not a.size:
        return None
    if on_equal_input and not draws_freely(region):
        setup = judgement.setup
        if judgement.states.faults[region.index].cause in ("kernel", "precision"):
            setup = replace(setup, values="native")
        try:
            x, y = (models.result(region, side, setup) for side in SIDES)
        except NotEvaluable:
            pass
        else:
            if x.shape == a.shape and y.value.size == a.size:
                return bounded_profile(x, y.rearranged(region.layout.to_a))
    return sampled_profile(a, b, region.layout)


def _call_pairs(models: ModelPair, region: Region) -> list[dict[str, Any]]:
    """The calls that are one operation, by their position in the region, and the arguments in which they differ."""
    a, b = ({call.index: position for position, call in enumerate(region.subgraph(side).calls)} for side in SIDES)
    return [
        {
            "a": a[call_pair.a.index],
            "b": b[call_pair.b.index],
            "differing": [each.meaning for each in call_pair.differences],
        }
        for call_pair in align_calls(models, region).call_pairs
    ]


def _stated(call: Call) -> _Stated:
    """Each argument in its framework's words, under the meaning that both frameworks share."""
    return tuple((meaning, cut(str(stated), _LONGEST_ARGUMENT)) for meaning, stated in meanings(call).items())


def _places(findings: Iterable[Finding]) -> Iterator[tuple[SideName, Place]]:
    return ((side, place) for finding in findings for side in SIDES if (place := getattr(finding, side)))


def _lone_outputs(models: ModelPair) -> Iterator[tuple[SideName, Place]]:
    """An output that only one side returns is a finding too, though no region holds it."""
    for side, graph in models.graphs.items():
        for value in graph.capture.outputs.values():
            if value not in graph.outputs and value in graph.producer:
                yield side, graph.producer[value].place
