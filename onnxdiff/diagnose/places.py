"""Choose the calls of a region that a finding points to."""

import numpy as np

from onnxdiff.core.arrays import gap, real, rms
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.reference import tolerances
from onnxdiff.verify.alignment import AlignedCalls, CallPair, align_calls, permutes, place_of
from onnxdiff.verify.model_pair import ModelPair


def first_apart(models: ModelPair, region: Region, aligned: AlignedCalls) -> CallPair | None:
    """Of the same calls on the same input, the first whose recorded results differ, however they are laid out."""

    def apart(*values: str) -> bool:
        a, b = (np.sort(real(models.sides[s].capture.tensors[x]), None) for s, x in zip(SIDES, values, strict=True))
        return a.size != b.size or bool(rms(gap(a, b)) > tolerances.VISIBLE * rms(b))

    sources = (models.regions[index] for index in region.sources)
    if not aligned.same_spelling or aligned.differing or any(apart(x.a.output, x.b.output) for x in sources):
        return None
    return next((pair for pair in aligned.call_pairs if apart(pair.a.outputs[0], pair.b.outputs[0])), None)


def layout_origin(models: ModelPair, region: Region) -> Region | None:
    """For a region that only meets values in another order, the region that first put them in that order."""
    aligned = align_calls(models, region)
    own = [sum(map(permutes, aligned.calls(side))) for side in SIDES]
    if not aligned.only_moves or own[0] != own[1] or any(permutes(call_pair.a) for call_pair in aligned.differing):
        return None
    origin = region
    while carrying := [index for index in origin.sources if not models.regions[index].layout.keeps_order]:
        origin = models.regions[carrying[-1]]
    return None if origin is region else origin


def readers(models: ModelPair, region: Region) -> dict[SideName, Place | None]:
    """The calls that take the region's value. At the output there are none, and the calls that made it stand in."""
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        value = region.subgraph(side).output
        later = (call for index in models.readers[region.index] for call in models.regions[index].subgraph(side).calls)
        places[side] = place_of(next((c for c in later if value in c.inputs), models.graphs[side].producer.get(value)))
    return places
