"""Two recorded runs, with their regions and their paired weights and outputs."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

import networkx as nx
import numpy as np

from onnxdiff.core.arrays import is_float, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, reachable
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.outputs import OutputPair
from onnxdiff.match.transfer import both_pieces, differing
from onnxdiff.match.weights import WeightPair
from onnxdiff.reference import formats, tolerances


class ModelPair:
    def __init__(
        self,
        sides: Mapping[SideName, Evaluator],
        graphs: Mapping[SideName, Graph],
        regions: Sequence[Region],
        weights: Sequence[WeightPair],
        outputs: Sequence[OutputPair],
        absorbed: Container[int] = (),
    ) -> None:
        self.sides, self.graphs, self.regions, self.weights = sides, graphs, regions, weights
        self.outputs = outputs
        self.absorbed = absorbed
        """The calls of B whose weights the sync folded into another layer's. A does not lack them."""
        self.flow = nx.DiGraph()
        """Leads from each region's index to those of the regions that read its value."""
        self.flow.add_nodes_from(region.index for region in regions)
        self.flow.add_edges_from((source, region.index) for region in regions for source in region.sources)
        self.readers: Mapping[int, list[int]] = nx.to_dict_of_lists(self.flow)
        self.paired = {side: {x[side].piece.parameter for x in weights if x.layout} for side in SIDES}
        """The parameters that have a partner of a fitting shape."""
        self._experts = {(side, x[side].call.index) for x in weights if x.expert is not None for side in SIDES}
        self._unequal: dict[int, list[WeightPair]] = defaultdict(list)
        self.recast: dict[tuple[SideName, str], np.dtype] = {}
        """Weights and inputs that one side holds in a narrower dtype."""
        for pair in differing(weights, sides["a"].capture, sides["b"].capture):
            if (dtype := _recast_type(*both_pieces(pair, sides["a"].capture, sides["b"].capture))) is None:
                self._unequal[pair.a.call.index].append(pair)
            else:
                self.recast["a", pair.a.piece.parameter] = self.recast["b", pair.b.piece.parameter] = dtype
        for region in filter(lambda region: region.is_input, regions):
            if (dtype := _recast_type(self.recorded(region, "a"), self.recorded(region, "b"))) is not None:
                self.recast["a", region.a.output] = self.recast["b", region.b.output] = dtype

    def name(self, side: SideName) -> str:
        """What the messages call a side."""
        own, other = (self.sides[s].framework.title for s in (side, opposite(side)))
        return f"side {side}" if own == other else own

    def ends(self) -> list[tuple[OutputPair, Region]]:
        """The region that each compared value ends. A later one of the same two values has the outputs' own layout."""
        last = {(region.a.output, region.b.output): region for region in self.regions}
        return [(x, last[x.a, x.b]) for x in self.outputs if x.a and x.b and (x.a, x.b) in last]

    def unequal_weights(self, region: Region) -> list[WeightPair]:
        return [pair for call in region.a.calls for pair in self._unequal.get(call.index, ())]

    def expert_calls(self, region: Region, side: SideName) -> list[Call]:
        return [call for call in region.subgraph(side).calls if (side, call.index) in self._experts]

    def after(self, indices: Iterable[int]) -> set[int]:
        """These regions, and all that depend on them."""
        return reachable(self.flow, indices)

    def behind(self, indices: Iterable[int]) -> set[int]:
        """These regions, and all that they depend on."""
        return reachable(self.flow.reverse(copy=False), indices)

    def has_other_sources(self, region: Region) -> bool:
        """Whether its two sides start from different earlier values."""
        a, b = ({self.regions[index].b.output for index in region.subgraph(side).feeds.values()} for side in SIDES)
        return a != b

    def computing(self, region: Region, side: SideName) -> list[Call]:
        return [call for call in region.subgraph(side).calls if self.graphs[side].computes(call)]

    def recorded(self, region: Region, side: SideName) -> np.ndarray:
        return self.sides[side].capture.tensors[region.subgraph(side).output]

    def unit(self, region: Region) -> float:
        """The coarsest unit roundoff of the values in it."""
        names = {
            side: [x for call in region.subgraph(side).calls for x in (*call.inputs, *call.outputs)] for side in SIDES
        }
        return formats.unit_of(self.sides[side].capture.values[name] for side in SIDES for name in names[side])

    def parting(self, region: Region) -> float:
        """The relative gap from which its two sides differ, whatever their bounds."""
        return max(tolerances.PARTED, tolerances.PARTED_IN_16_BITS * self.unit(region))


def _recast_type(a: np.ndarray, b: np.ndarray) -> np.dtype | None:
    """The dtype of the one that is just the other in a narrower dtype, if either is."""
    if a.dtype == b.dtype or a.shape != b.shape or not (is_float(a.dtype) and is_float(b.dtype)):
        return None
    narrow, wide = sorted((a, b), key=lambda array: array.itemsize)
    with np.errstate(over="ignore"):
        rounded = wide.astype(narrow.dtype)
    in_range = np.array_equal(np.isfinite(rounded), np.isfinite(wide))
    return narrow.dtype if in_range and same_values(narrow, rounded) else None
