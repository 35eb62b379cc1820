"""The scores behind an output of labels, tokens or truth values.

Such an output can be equal on every trial though the models differ. So trials also compare the last floats before it.
"""

from onnxdiff.core.arrays import is_float
from onnxdiff.core.graph import Graph
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Watched
from onnxdiff.verify.model_pair import ModelPair

_MOST_FOR_AN_OUTPUT = 2  # A comparison has two operands. A model that generates has scores at each step.


def watched_calls(models: ModelPair) -> dict[SideName, list[Watched]]:
    """The calls that give those scores, in the same order on both sides."""
    regions = {x.index: x for _, end in models.ends() for x in _scores_behind(models, end)}.values()
    return {side: [_watched(models.graphs[side], x.subgraph(side).output) for x in regions] for side in SIDES}


def _scores_behind(models: ModelPair, end: Region) -> list[Region]:
    graph, found, waiting, seen = models.graphs["b"], [], [end.index], {end.index}
    while waiting:
        region = models.regions[waiting.pop()]
        if not is_float(graph.capture.values[region.b.output].dtype):
            waiting += set(region.sources) - seen
            seen.update(region.sources)
        elif region is not end and region.b.output not in graph.tables and _is_computed(models, region):
            found.append(region.index)
    return [models.regions[index] for index in sorted(found)[-_MOST_FOR_AN_OUTPUT:]]


def _is_computed(models: ModelPair, region: Region) -> bool:
    return all(region.subgraph(side).output in models.graphs[side].producer for side in SIDES)


def _watched(graph: Graph, value: str) -> Watched:
    call = graph.producer[value]
    op, line = call.place.op, (call.place.file, call.place.line)
    later = [(x.place.file, x.place.line) for x in graph.capture.calls[call.index + 1 :] if x.place.op == op]
    return Watched(op, len(later), line, later.count(line))
