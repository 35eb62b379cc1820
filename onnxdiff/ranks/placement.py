"""How one joined value is made of the values of several parts. A part is one rank's call of the model.

Every placement can be taken apart again, so the joined graph computes what the ranks did, however they were chosen.
A poor choice only makes values that the other model does not have.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Literal

import numpy as np

from onnxdiff.core.layout import Shape


@dataclass(frozen=True)
class Shard:
    """Each part has a piece of one axis."""

    axis: int
    blocks: int = 1
    """The axis consists of this many blocks that are each divided among the parts, as a packed q, k and v is."""
    rows: Mapping[int, Sequence[int]] | None = None
    """For each part, which samples of the batch it has. None where the pieces follow each other."""

    def fits(self, shapes: Mapping[int, Shape]) -> bool:
        others = {(shape[: self.axis], shape[self.axis + 1 :]) for shape in shapes.values()}
        if len(others) > 1 or any(len(x) <= self.axis or x[self.axis] % self.blocks for x in shapes.values()):
            return False
        if self.rows is None:
            return True
        inner = {divmod(x[self.axis] // self.blocks, len(self.rows[part])) for part, x in shapes.items()}
        return shapes.keys() == self.rows.keys() and len(inner) == 1 and not inner.pop()[1]


Placement = Shard | Literal["replicated", "apart"]
"""`apart`: the parts' values only lie one after another, flattened. Partial sums do."""


@dataclass(frozen=True, eq=False)
class Joined:
    name: str
    placement: Placement
    shapes: Mapping[int, Shape]
    """Of the parts that have the value."""

    @cached_property
    def shape(self) -> Shape:
        first, shard = next(iter(self.shapes.values())), self.placement
        if not isinstance(shard, Shard):
            return first if shard == "replicated" else (sum(map(prod, self.shapes.values())),)
        return (*first[: shard.axis], sum(x[shard.axis] for x in self.shapes.values()), *first[shard.axis + 1 :])

    @cached_property
    def positions(self) -> dict[int, np.ndarray]:
        """Where each part's piece lies along a shard's axis."""
        shard = self.placement
        assert isinstance(shard, Shard)
        ends = accumulate((x[shard.axis] // shard.blocks for x in self.shapes.values()), initial=0)
        rows = shard.rows or {part: range(*span) for part, span in zip(self.shapes, pairwise(ends), strict=True)}
        size = self.shape[shard.axis]
        whole = np.arange(size).reshape(shard.blocks, sum(map(len, rows.values())), -1 if size else 0)
        return {part: whole[:, list(rows[part])].ravel() for part in self.shapes}

    @property
    def order(self) -> np.ndarray:
        """Turns the pieces, one after another, into the whole."""
        return np.argsort(np.concatenate(list(self.positions.values())))

    def of(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        if isinstance(self.placement, Shard):
            return np.concatenate(arrays, self.placement.axis).take(self.order, self.placement.axis)
        return arrays[0] if self.placement == "replicated" else np.concatenate([x.ravel() for x in arrays])
