"""Several runs of the same models as one report, in which each finding is said once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.core.report import Finding, Report, Verdict

_MOST_NAMED = 8
_WORST_FIRST: tuple[Verdict, ...] = ("mismatch", "inconclusive", "match")


def joined(reports: Mapping[str, Report], noun: str) -> Report:
    """`reports` are keyed by the name of their `noun`, as in step 3 or input x.npy."""
    first = next(iter(reports.values()))
    coverages = [report.coverage for report in reports.values()]
    counts = {name: sum(getattr(c, name) for c in coverages) for name in ("regions", "judged", "not_judged", "ignored")}
    by_side = {
        name: {side: sum(getattr(each, name).get(side, 0) for each in coverages) for side in first.sides}
        for name in ("calls", "opaque_calls", "unused_calls")
    }
    sources = {
        key: lines for each in reports.values() for key, lines in (each.details or {}).get("sources", {}).items()
    }
    return replace(
        first,
        verdict=min((report.verdict for report in reports.values()), key=_WORST_FIRST.index),
        findings=_said_once(reports, noun, lambda report: report.findings),
        notes=_said_once(reports, noun, lambda report: report.notes),
        coverage=replace(first.coverage, **counts, **by_side),  # type: ignore[arg-type]
        regions=tuple(region for report in reports.values() for region in report.regions),
        details={"sources": sources} if sources else None,
    )


def named(noun: str, names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(map(str, names[:_MOST_NAMED]))}{more}"


def _said_once(
    reports: Mapping[str, Report], noun: str, pick: Callable[[Report], Iterable[Finding]]
) -> tuple[Finding, ...]:
    seen: dict[object, tuple[Finding, dict[str, None]]] = {}
    regions_before = 0
    for name, report in reports.items():
        for item in pick(report):
            key = (item.cause, item.phase, item.side, item.a, item.b, item.a or item.b or item.message)
            region = None if item.region is None else regions_before + item.region
            seen.setdefault(key, (replace(item, region=region), {}))[1][name] = None
        regions_before += len(report.regions)

    def placed(item: Finding, names: list[str]) -> Finding:
        when = f"every {noun}" if len(names) == len(reports) > 1 else named(noun, names)
        kind = item.kind if item.kind in (None, DOUBT) else f"{item.kind} {when}"
        return replace(item, message=f"{item.message} Seen in {when}.", kind=kind)

    return tuple(placed(item, list(names)) for item, names in seen.values())
