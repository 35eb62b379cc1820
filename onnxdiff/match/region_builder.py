"""The regions found so far, and the parts of the graphs that they leave open."""

from collections.abc import Container, Iterable

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Edge, Graph
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Region, Subgraph


class Frontier:
    """Where one graph is cut by regions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.by_value: dict[str, int] = {}
        self.by_edge: dict[Edge, int] = {}
        """Exceptions for single readers: one call may lack an activation that a skip connection never had."""

    def region_at(self, reader: int | None, value: str) -> int | None:
        return self.by_edge.get((reader, value), self.by_value.get(value))

    def open_calls(self, edges: Iterable[Edge], known: Container[str] = ()) -> tuple[list[Call], dict[Edge, int]]:
        """The calls between these edges and the regions or `known` values behind them, and where regions enter."""
        calls, cuts = self.graph.between(edges, lambda edge: edge[1] in known or self.region_at(*edge) is not None)
        return calls, {edge: region for edge in cuts if (region := self.region_at(*edge)) is not None}

    def subgraph(self, value: str) -> Subgraph:
        calls, feeds = self.open_calls([(None, value)])
        return Subgraph(value, tuple(calls), feeds)

    def is_settled(self, value: str) -> bool:
        """Whether the value is in a region, or is just a rearrangement of one that is."""
        while value not in self.by_value:
            call = self.graph.producer.get(value)
            if call is None or not self.graph.rearranges(call):
                return False
            value = call.inputs[0]
        return True


class RegionBuilder:
    def __init__(self, a: Graph, b: Graph) -> None:
        self.a, self.b = Frontier(a), Frontier(b)
        self.regions: list[Region] = []
        self._rewired: dict[tuple[str, str, Layout], int] = {}

    def link(self, a: str, b: str, layout: Layout, readers: Iterable[Call] = ()) -> None:
        """From here on A reads B's value. If `a` is in a region already, that holds for `readers` only."""
        if a not in self.a.by_value:
            self.a.by_value[a] = self.add(a, b, layout).index
            return
        if (a, b, layout) not in self._rewired:
            self._rewired[a, b, layout] = self.add(a, b, layout).index
        self.a.by_edge.update({(reader.index, a): self._rewired[a, b, layout] for reader in readers})

    def add(self, a: str, b: str, layout: Layout, output: str | None = None) -> Region:
        region = Region(len(self.regions), self.a.subgraph(a), self.b.subgraph(b), layout, output)
        self.regions.append(region)
        if output is None:
            self.b.by_value.setdefault(b, region.index)
        return region
