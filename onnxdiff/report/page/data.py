"""What the page's scripts are given."""

from dataclasses import replace
from typing import Any

from onnxdiff.core.encoding import short_number
from onnxdiff.core.grouping import numbered
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.report.page.cards import blamed_calls
from onnxdiff.report.quotes import quotes_of
from onnxdiff.report.wording import location

MARKS = {"agrees": "✓", "fault": "✕", "doubt": "?", "ignored": "\N{EN DASH}"}
"""Each result has a sign as well as a colour."""

_STATES = {"rounding": "agrees", "not judged": "doubt", "ignored": "ignored"}


def script_data(report: ReportData) -> dict[str, Any]:
    """Regions point into `places`, since a loop repeats its places on every pass."""
    details = report.details or {}
    if len(details.get("regions", report.regions)) != len(report.regions):
        raise ValueError("the details are not those of these regions")
    blamed: dict[int, dict[str, int]] = {}
    places: dict[Place, int] = {}
    remarks: dict[int, list[dict[str, Any]]] = {}
    phases: dict[int, str] = {}
    # A line that runs twice, and a fault's effects, have further regions than the finding's own.
    further: dict[int, list[int]] = {}
    for index, region in enumerate(report.regions):
        if region.finding is not None and report.findings[region.finding].region != index:
            further.setdefault(id(report.findings[region.finding]), []).append(index)
    for name, items in [("finding", report.findings), ("note", report.notes)]:
        for number, group in numbered(items):
            for item in group:
                remark = {"name": name, "number": number, "phase": item.phase, "words": _words(report, item)}
                for index in (x for x in (item.region, *further.get(id(item), ())) if x is not None):
                    remarks.setdefault(index, []).append(remark)
                    if name == "finding":
                        calls = blamed_calls(report, replace(item, region=index))
                        blamed.setdefault(index, {side: calls[side] for side in "ab" if side in calls})
                    if item.cause == report.regions[index].result:
                        phases.setdefault(index, item.phase)
    differing = {entry.name for entry in report.observations if entry.status == "differs"}
    outputs: dict[int, list[dict[str, Any]]] = {}
    for name, index in details.get("outputs", {}).items():
        outputs.setdefault(index, []).append({"name": name, "differs": name in differing})
    regions = [
        {
            **{side: [places.setdefault(place, len(places)) for place in getattr(region, side)] for side in "ab"},
            "result": region.result,
            "state": _STATES.get(region.result, "fault"),
            "excess": short_number(region.excess),
            "drift": short_number(region.drift),
            "reason": region.reason,
            "phase": phases.get(index, "forward"),
            "remarks": remarks.get(index, []),
            "blamed": blamed.get(index, {}),
            "outputs": outputs.get(index, []),
        }
        for index, region in enumerate(report.regions)
    ]
    return {
        "sides": {name: side.environment.get("framework", "") for name, side in report.sides.items()},
        "marks": MARKS,
        "regions": regions,
        "places": [{"module": place.module, "op": place.op, "location": location(place)} for place in places],
        "steps": [{"drift": short_number(step.weight_drift), "rounding": step.rounding} for step in report.steps],
        "details": {key: details.get(key, []) for key in ("regions", "arguments", "gradients", "buffers", "updates")},
    }


def _words(report: ReportData, finding: Finding) -> str:
    """What its card shows, for the search."""
    code = (text for quote in quotes_of(report, finding).values() for _, text in quote.lines)
    return " ".join(filter(None, [finding.rule, finding.message, finding.fix, *map(str.strip, code)]))
