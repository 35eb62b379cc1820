"""What the HTML page shows beyond the findings. It is strict JSON, and only the page reads it.

The page does without any key of `Report.details` that is missing.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

from onnxdiff.core.arguments import meanings
from onnxdiff.core.capture import Call
from onnxdiff.core.encoding import short_number
from onnxdiff.core.grouping import grouped
from onnxdiff.core.mode import READ, output_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.result import Result
from onnxdiff.core.text import cut
from onnxdiff.diagnose.error_profile import bounded_profile, sampled_profile
from onnxdiff.diagnose.operands import lone_weights
from onnxdiff.diagnose.sources import quoted_sources
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.kernels import off_calls
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.randomness import draws_freely

_MOST_KINDS, _MOST_REPEATS, _ELEMENTS_OF_REPEATS = 16, 48, 1 << 20
_LONGEST_ARGUMENT = 120

_Stated = tuple[tuple[str, str], ...]


def region_details(forward: Forward, result: Result) -> dict[str, Any]:
    """`regions` runs parallel to the report's, and their calls point into `arguments`. The sides must still be open."""
    models, position = forward.models, {region.index: place for place, region in enumerate(forward.shown)}
    evaluated = _worth_evaluating(forward, result)
    arguments: dict[_Stated, int] = {}
    audits = {side: models.sides[side].assuming("opaque").audits for side in SIDES}

    @cache
    def call_details(side: SideName, index: int) -> dict[str, Any]:
        """Regions can share calls."""
        call, audit = models.sides[side].capture.calls[index], audits[side][index]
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
            "calls": [call_details(side, call.index) for call in subgraph.calls],
        }

    regions = [
        {
            **{side: side_details(side, region) for side in SIDES},
            "twins": _call_pairs(models, region),
            "error": _error(forward, region, on_equal_input=region.index in evaluated),
        }
        for region in (models.regions[index] for index in position)
    ]
    return {
        "regions": regions,
        "outputs": {
            output_name(pair.path): position[region.index]
            for pair, region in models.ends()
            if region.index in position and not pair.path.startswith(READ)
        },
        "arguments": [dict(stated) for stated in arguments],
        "sources": source_lines(result, models.sides),
        **_training_details(result.errors, position),
    }


def source_lines(result: Result, sides: Mapping[SideName, Evaluator]) -> dict[str, Any]:
    """A file names source files of another time or machine. What lies under those names here is not its code."""
    live = [name for name, side in sides.items() if side.live]
    items = (*result.findings, *result.all_notes)
    return quoted_sources((side, place) for item in items for side in live if (place := item.at(side)))


def _training_details(errors: Mapping[str, Mapping[int, float]], shown: Iterable[int]) -> dict[str, Any]:
    excess, drift = errors.get("gradient excess", {}), errors.get("gradient drift", {})
    buffers = errors.get("state excess", {})
    return {
        "buffers": [short_number(buffers.get(index)) for index in shown if buffers],
        "gradients": [
            [short_number(excess.get(index)), short_number(drift.get(index))] for index in shown if excess or drift
        ],
        "updates": [short_number(each) for each in errors.get("update excess", {}).values()],
    }


def _worth_evaluating(forward: Forward, result: Result) -> set[int]:
    """The worst fault of each kind. One fault can repeat in every layer, so repeats count only while they are small."""
    models, faults, shown = forward.models, forward.known.faults, forward.shown
    kinds = [[shown[x.region].index for x in group if x.region is not None] for group in grouped(result.findings)]
    kinds = [[index for index in kind if index in faults] for kind in kinds]
    worst = [max(kind, key=lambda x: forward.result.regions[x].excess or 0) for kind in kinds if kind][:_MOST_KINDS]
    repeats = [index for index in faults if index not in worst][:_MOST_REPEATS]
    sizes = accumulate(models.recorded(models.regions[index], "b").size for index in repeats)
    small = [index for index, size in zip(repeats, sizes, strict=True) if size <= _ELEMENTS_OF_REPEATS]
    return {*worst, *small}


def _error(forward: Forward, region: Region, *, on_equal_input: bool) -> dict[str, Any] | None:
    """None where the two values cannot be held against each other element by element."""
    a, b = (forward.models.recorded(region, side) for side in SIDES)
    if a.shape != region.layout.shape or a.size != b.size or not a.size:
        return None
    if on_equal_input and not draws_freely(region):
        experiment = forward.fresh.plain
        if off_calls(forward.models, region):
            experiment = experiment.by("native")
        x, y = (attempt(experiment.result, region, side) for side in SIDES)
        if x and y and x.shape == a.shape and y.value.size == a.size:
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
            "only": lone_weights(models, call_pair),
        }
        for call_pair in align_calls(models, region).call_pairs
    ]


def _stated(call: Call) -> _Stated:
    """Each argument in its framework's words, under the meaning that both frameworks share."""
    return tuple((meaning, cut(str(stated), _LONGEST_ARGUMENT)) for meaning, stated in meanings(call).items())
