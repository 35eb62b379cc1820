"""What the matcher gives the judge.

A region claims that one value of A and one of B are the same thing. Its calls on each side are those that lead to
that value from earlier regions' values. If every claim holds, the outputs are equal, however the regions were chosen:
a poor choice can blur where a fault is, but cannot hide it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxdiff.core.capture import Call
from onnxdiff.core.layout import Layout

Edge = tuple[int | None, str]
"""A value where one call reads it, or with None where it is the cone's own output."""


@dataclass(frozen=True)
class Subgraph:
    """One side of a region."""

    output: str
    calls: tuple[Call, ...]
    """In the order they ran. Two regions can share calls, as q, k and v share a packed product."""
    feeds: Mapping[Edge, int]
    """The earlier region that gives each value that enters. Other operands are parameters and constants."""


@dataclass(frozen=True)
class Region:
    index: int
    a: Subgraph
    b: Subgraph
    layout: Layout
    output: str | None = None
    """For a region that ends in the models' output, its path there."""

    @property
    def is_input(self) -> bool:
        return self.output is None and not (self.a.calls or self.b.calls or self.a.feeds or self.b.feeds)

    @property
    def sources(self) -> list[int]:
        return sorted({*self.a.feeds.values(), *self.b.feeds.values()})

    def subgraph(self, side: str) -> Subgraph:
        return self.a if side == "a" else self.b
