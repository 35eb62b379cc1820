"""What the matcher gives the judge.

A region claims that one value of A and one of B are the same thing. Its calls on each side are those that lead to
that value from earlier regions' values. If every claim holds, the outputs are equal, however the regions were chosen:
a poor choice can blur where a fault is, but cannot hide it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Edge
from onnxdiff.core.layout import Layout
from onnxdiff.core.program import Instruction, Key, Program


@dataclass(frozen=True)
class Subgraph:
    """One side of a region."""

    output: str
    calls: tuple[Call, ...]
    """In the order they ran. Two regions can share calls, as q, k and v share a packed product."""
    feeds: Mapping[Edge, int]
    """The earlier region that gives each value that enters. Other operands are parameters and constants."""

    @cached_property
    def program(self) -> Program:
        return Program.of(self.calls, [self.output], self.feeds)

    def up_to(self, reader: Call, value: str) -> "Subgraph":
        """The part that gives one call's operand."""
        source = self.feeds.get((reader.index, value))
        calls = tuple(call for call in self.calls if call.index < reader.index)
        return Subgraph(value, calls, self.feeds if source is None else {**self.feeds, (None, value): source})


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
    def is_random(self) -> bool:
        return any(call.random for call in (*self.a.calls, *self.b.calls))

    @property
    def sources(self) -> list[int]:
        return sorted({*self.a.feeds.values(), *self.b.feeds.values()})

    def subgraph(self, side: str) -> Subgraph:
        return self.a if side == "a" else self.b


def joint_program(regions: Sequence[Region], side: str, ends: Sequence[Region]) -> Program:
    """One side of several regions in order. A call that two of them share runs in each, on that region's operands."""
    keys: dict[Key, Key] = {}
    instructions = []
    for region in regions:
        program = region.subgraph(side).program
        own = keys | {key: (region.index, key) for each in program.instructions for key in each.results}
        for each in program.instructions:
            operands, results = (tuple(own.get(key, key) for key in group) for group in (each.operands, each.results))
            instructions.append(Instruction(each.call, operands, results))
        keys[region.index] = own.get(program.outputs[0], program.outputs[0])
    return Program(tuple(instructions), tuple(keys[region.index] for region in ends))
