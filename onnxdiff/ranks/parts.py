"""The runs that are joined, and which of their calls belong together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import numpy as np

from onnxdiff.core.arrays import relative_gap, same_values
from onnxdiff.core.capture import Call, Capture, Value
from onnxdiff.core.graph import Graph
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result
from onnxdiff.core.text import listed
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.ranks.placement import Joined
from onnxdiff.reference import tolerances
from onnxdiff.storage.reading import StoredCapture

Step = Mapping[int, Call]
"""One line of the program, by the parts that ran it."""


@dataclass(frozen=True, eq=False)
class Part:
    """One call of the model, on one rank or on several that are joined already."""

    stored: StoredCapture
    ranks: tuple[int, ...]
    batch: int = 0
    """Which of the calls before one optimizer step it is."""
    result: Result = field(default_factory=Result)
    """What joining it showed."""
    suspects: Mapping[Place, Finding] = field(default_factory=dict)
    """For a joined call, what is wrong with it if it differs from the other model."""
    shards: Mapping[str, tuple[Joined, Sequence[Sequence[int]]]] = field(default_factory=dict)
    """The sharded values, with the ranks that hold each piece."""
    guessed: tuple[str, ...] = ()
    """The weights whose pieces may lie in another order than was taken."""
    lost: tuple[Place, ...] = ()
    """The calls behind which a sharded axis could not be followed."""
    lone: Mapping[Place, tuple[int, ...]] = field(default_factory=dict)
    """The calls that only some ranks make, with those ranks. A bias that only one adds is usual, and left out."""

    @property
    def capture(self) -> Capture:
        return self.stored.capture

    @cached_property
    def graph(self) -> Graph:
        capture = self.capture
        return Graph(
            capture, [*capture.outputs.values(), *capture.state.values(), *(x.value for x in capture.readouts)]
        )

    def changed(self, **fields: Any) -> "Part":
        """With these fields of its capture replaced."""
        return self.holding(replace(self.capture, **fields))

    def holding(self, capture: Capture) -> "Part":
        return replace(self, stored=replace(self.stored, capture=capture))

    def values(self, names: Iterable[str]) -> list[Value]:
        return [self.capture.values[name] for name in names]


def aligned_steps(parts: Sequence[Part]) -> list[Step]:
    """Ranks run one program, but a line such as `if rank == 0` runs on only some."""

    def key(call: Call) -> object:
        return call.place, len(call.outputs)

    steps: list[dict[int, Call]] = []
    for index, part in enumerate(parts):
        calls, merged = part.graph.calls, []
        known, own = [key(next(iter(step.values()))) for step in steps], [key(call) for call in calls]
        edits = [("equal", 0, len(own), 0, len(own))] if known == own else None
        for tag, start, end, first, last in edits or SequenceMatcher(None, known, own, autojunk=False).get_opcodes():
            if tag == "equal":
                merged += [{**step, index: x} for step, x in zip(steps[start:end], calls[first:last], strict=True)]
            else:
                merged += [*steps[start:end], *({index: call} for call in calls[first:last])]
        steps = merged
    return list(steps)


def all_same(arrays: Sequence[np.ndarray]) -> bool:
    return all(same_values(arrays[0], each) for each in arrays[1:])


def outputs_agree(own: Capture, other: Capture) -> bool:
    ends = [(own.tensors[x.a], other.tensors[x.b]) for x in pair_outputs(own, other) if x.a and x.b]
    return bool(ends) and all(x.shape == y.shape and relative_gap(x, y) <= tolerances.VISIBLE for x, y in ends)


def ranks_of(parts: Iterable[Part]) -> str:
    ranks = sorted({rank for part in parts for rank in part.ranks})
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks, 8)}"
