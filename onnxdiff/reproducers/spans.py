"""Join neighbouring regions into one, for a fault that cannot be seen or mended in a single region."""

from collections.abc import Collection

from onnxdiff.judge.bench import SIDES, Bench
from onnxdiff.match.regions import Cone, Region
from onnxdiff.report.model import Finding

_MOST_REGIONS = 12


def joined(bench: Bench, indices: Collection[int]) -> Region:
    """The last of these regions, with those of the others that lead to it."""
    last = bench.regions[max(indices)]
    inside = [bench.regions[index] for index in sorted(_leading_to(bench, last.index, indices))]
    return Region(last.index, _cone(inside, "a"), _cone(inside, "b"), last.layout, last.output)


def around_places(bench: Bench, region: Region, finding: Finding) -> set[int]:
    """The regions from a finding's own to the calls that it points at, such as a transpose that nothing undoes."""
    ends = {region.index}
    for side in SIDES:
        place = getattr(finding, side)
        homes = [r.index for r in bench.regions if any(call.place == place for call in r.cone(side).calls)]
        ends.add(min(homes, key=lambda index: abs(index - region.index), default=region.index))
    reached = set(ends)
    for each in bench.regions[min(ends) : max(ends)]:
        if not reached.isdisjoint(each.sources):
            reached.add(each.index)
    span = _leading_to(bench, max(ends), reached)
    return span if ends <= span and len(span) <= _MOST_REGIONS else {region.index}


def _leading_to(bench: Bench, last: int, among: Collection[int]) -> set[int]:
    kept = {last}
    for index in sorted(among, reverse=True):
        if not (kept.isdisjoint(bench.readers[index]) or bench.regions[index].is_input):
            kept.add(index)
    return kept


def _cone(regions: list[Region], side: str) -> Cone:
    cones = {region.index: region.cone(side) for region in regions}

    def outside(source: int | None) -> int | None:
        """None for a value that is computed inside. A region with no call on this side only passes one on."""
        return outside(cones[source].feeds.get((None, cones[source].output))) if source in cones else source

    last = regions[-1].index
    edges = [
        item for index, cone in cones.items() for item in cone.feeds.items() if item[0][0] is not None or index == last
    ]
    calls = {call.index: call for cone in cones.values() for call in cone.calls}
    feeds = {edge: found for edge, source in edges if (found := outside(source)) is not None}
    return Cone(cones[last].output, tuple(calls[index] for index in sorted(calls)), feeds)
