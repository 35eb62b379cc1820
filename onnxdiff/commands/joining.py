"""Join several runs of the same models into one result, in which each finding is said once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import add, attrgetter
from statistics import fmean

from onnxdiff.core.claims import Claim, Unknown
from onnxdiff.core.report import Finding, Gap
from onnxdiff.core.result import Result, claimed
from onnxdiff.core.text import listed
from onnxdiff.verify.verdict import unclaimed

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
    runs, regions_before = {}, 0
    for name, result in results.items():
        # What one run left out must not give way to another run's claim, as it does to a later phase's.
        missing = (Claim((about,), Unknown(f"nothing has judged it in {noun} {name}")) for about in unclaimed(result))
        runs[name] = (result + claimed(*missing)).renumbered(partial(add, regions_before))
        regions_before += len(result.regions)
    placed = _with_runs(runs, noun)
    notes: dict[Hashable, Finding] = {}
    for note in (note for result in runs.values() for note in result.notes):
        notes.setdefault(_identity(note), note)
    return replace(
        first,
        claims=tuple(claim for result in runs.values() for claim in result.reworded(placed, notes_too=True).claims),
        notes=tuple(map(placed, notes.values())),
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


def _identity(item: Finding) -> Hashable:
    return item.cause, item.phase, item.side, item.a, item.b, item.a or item.b or item.message


def _with_runs(results: Mapping[str, Result], noun: str) -> Callable[[Finding], Finding]:
    """A function that adds to a finding or a note in which runs it was seen."""
    seen: dict[Hashable, dict[str, None]] = defaultdict(dict)
    found = {_identity(finding) for result in results.values() for finding in result.findings}
    for name, result in results.items():
        notes = (claim.finding for claim in result.claims if claim.finding and not claim.differs)
        # Where one run has a finding, another's note that it does not show there is no sighting.
        for item in (*result.findings, *(x for x in (*notes, *result.notes) if _identity(x) not in found)):
            seen[_identity(item)][name] = None

    def placed(item: Finding) -> Finding:
        names = list(seen[_identity(item)])
        when = f"every {noun}" if len(names) == len(results) > 1 else named(noun, names)
        return replace(item, message=f"{item.message} Seen in {when}.", kind=item.kind and f"{item.kind} {when}")

    return placed
