"""Join several runs of the same models into one result, in which each finding is said once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from statistics import fmean

from onnxdiff.core.report import Finding, Gap
from onnxdiff.core.result import Result
from onnxdiff.core.text import listed

_NUMBERS = attrgetter("largest", "mean", "scale", "agreeing", "count")


def joined(results: Mapping[str, Result], noun: str) -> Result:
    """`results` are keyed by the name of their `noun`, as in step 3 or input x.npy."""
    first = next(iter(results.values()))
    coverages = [result.coverage for result in results.values()]
    counts = {name: sum(getattr(c, name) for c in coverages) for name in ("regions", "ignored")}
    by_side = {
        name: {side: sum(getattr(each, name).get(side, 0) for each in coverages) for side in first.sides}
        for name in ("calls", "opaque_calls", "unused_calls")
    }
    sources = {
        key: lines for each in results.values() for key, lines in (each.details or {}).get("sources", {}).items()
    }
    # What one run left unknown must not give way to another run's result, as it does to a later phase's.
    entries = tuple(
        replace(x, doubt=f"nothing has judged it in {noun} {name}") if x.status == "unknown" and not x.doubt else x
        for name, each in results.items()
        for x in each.observations
    )
    return replace(
        first,
        observations=(Result() + Result(entries)).observations,
        findings=_said_once(results, noun, lambda result: result.findings),
        notes=_said_once(results, noun, lambda result: result.notes),
        coverage=replace(first.coverage, **counts, **by_side),  # type: ignore[arg-type]
        regions=tuple(region for result in results.values() for region in result.regions),
        output_gaps=_over_all(gap for result in results.values() for gap in result.output_gaps),
        layer_gaps=_over_all(gap for result in results.values() for gap in result.layer_gaps),
        details={"sources": sources} if sources else None,
    )


def named(noun: str, names: Sequence[object]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {listed(names, 8)}"


def _over_all(gaps: Iterable[Gap]) -> tuple[Gap, ...]:
    """For each name the largest gap of any run, the mean of the runs' means, and the sums of their counts."""
    by_name: dict[str, list[Gap]] = {}
    for gap in gaps:
        by_name.setdefault(gap.name, []).append(gap)

    def merged(name: str, runs: list[Gap]) -> Gap:
        if any(each.largest is None for each in runs):
            return Gap(name)
        largest, means, scales, agreeing, counts = zip(*map(_NUMBERS, runs), strict=True)
        return Gap(name, max(largest), fmean(means), max(scales), runs[0].counted, sum(agreeing), sum(counts))

    return tuple(merged(name, runs) for name, runs in by_name.items())


def _said_once(
    results: Mapping[str, Result], noun: str, pick: Callable[[Result], Iterable[Finding]]
) -> tuple[Finding, ...]:
    seen: dict[object, tuple[Finding, dict[str, None]]] = {}
    regions_before = 0
    for name, result in results.items():
        for item in pick(result):
            key = (item.cause, item.phase, item.side, item.a, item.b, item.a or item.b or item.message)
            region = None if item.region is None else regions_before + item.region
            seen.setdefault(key, (replace(item, region=region), {}))[1][name] = None
        regions_before += len(result.regions)

    def placed(item: Finding, names: list[str]) -> Finding:
        when = f"every {noun}" if len(names) == len(results) > 1 else named(noun, names)
        kind = item.kind and f"{item.kind} {when}"
        return replace(item, message=f"{item.message} Seen in {when}.", kind=kind)

    return tuple(placed(item, list(names)) for item, names in seen.values())
