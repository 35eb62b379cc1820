"""Check the matcher's work: agreeing regions prove the outputs equal only if they cover all that leads to them."""

from collections.abc import Iterator

from onnxdiff.core.claims import Claim, Observable, Unknown
from onnxdiff.core.mode import READ, output_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.match.outputs import OutputPair
from onnxdiff.verify.model_pair import ModelPair


def uncovered(models: ModelPair) -> Iterator[Claim]:
    """An unknown claim for each compared value that the regions do not lead to without a gap."""
    ends = {pair: region.index for pair, region in models.ends()}
    broken = models.after(x.index for x in models.regions if not all(_is_closed(models, x, side) for side in SIDES))
    for pair in models.outputs:
        if pair.a and pair.b and (pair not in ends or ends[pair] in broken):
            yield Claim((observable(pair),), Unknown("the regions do not cover all the calls that lead to it"))


def observable(pair: OutputPair) -> Observable:
    return Observable("readout" if pair.path.startswith(READ) else "output", output_name(pair.path))


def _is_closed(models: ModelPair, region: Region, side: SideName) -> bool:
    """Whether each value that enters is stored, or is what an earlier region claims something about."""
    subgraph, graph = region.subgraph(side), models.graphs[side]
    for (_, value), source in subgraph.feeds.items():
        if source >= region.index or models.regions[source].subgraph(side).output != value:
            return False
    return not any(key in graph.producer for key in subgraph.program.leaves)
