"""Join neighbouring regions into one, for a fault that cannot be seen or mended in a single region."""

from collections.abc import Collection

from onnxdiff.core.regions import Region, Subgraph
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.verify.model_pair import ModelPair

_MOST_REGIONS = 12


def joined(models: ModelPair, indices: Collection[int]) -> Region:
    """The last of these regions, with those of the others that lead to it."""
    last = models.regions[max(indices)]
    inside = [models.regions[index] for index in sorted(_leading_to(models, last.index, indices))]
    return Region(last.index, _subgraph(inside, "a"), _subgraph(inside, "b"), last.layout, last.output)


def around_places(models: ModelPair, region: Region, finding: Finding) -> set[int]:
    """The regions from a finding's own to the calls that it points at, such as a transpose that nothing undoes."""
    ends = {region.index}
    for side in SIDES:
        place = finding.at(side)
        homes = [r.index for r in models.regions if any(call.place == place for call in r.subgraph(side).calls)]
        ends.add(min(homes, key=lambda index: abs(index - region.index), default=region.index))
    reached = {index for index in models.after(ends) if index <= max(ends)}
    span = _leading_to(models, max(ends), reached)
    return span if ends <= span and len(span) <= _MOST_REGIONS else {region.index}


def _leading_to(models: ModelPair, last: int, among: Collection[int]) -> set[int]:
    kept = {last}
    for index in sorted(among, reverse=True):
        if not (kept.isdisjoint(models.readers[index]) or models.regions[index].is_input):
            kept.add(index)
    return kept


def _subgraph(regions: list[Region], side: str) -> Subgraph:
    subgraphs = {region.index: region.subgraph(side) for region in regions}

    def outside(source: int | None) -> int | None:
        """None for a value that is computed inside. A region with no call on this side only passes one on."""
        return outside(subgraphs[source].feeds.get((None, subgraphs[source].output))) if source in subgraphs else source

    last = regions[-1].index
    edges = [
        item
        for index, subgraph in subgraphs.items()
        for item in subgraph.feeds.items()
        if item[0][0] is not None or index == last
    ]
    calls = {call.index: call for subgraph in subgraphs.values() for call in subgraph.calls}
    feeds = {edge: found for edge, source in edges if (found := outside(source)) is not None}
    return Subgraph(subgraphs[last].output, tuple(calls[index] for index in sorted(calls)), feeds)
