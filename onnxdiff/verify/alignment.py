"""Set the two sides' calls in a region side by side."""

from collections.abc import Container, Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from onnxdiff.core.arguments import Difference, differences
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import alike
from onnxdiff.core.operations import label
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Both, SideName
from onnxdiff.match.alignment import align
from onnxdiff.verify.model_pair import ModelPair


@dataclass(frozen=True)
class CallPair(Both[Call]):
    """One operation as both sides call it."""

    a: Call
    b: Call
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class AlignedCalls:
    """A region's calls side by side."""

    calls_a: tuple[Call, ...]
    calls_b: tuple[Call, ...]
    call_pairs: tuple[CallPair, ...]
    only_moves: bool

    def calls(self, side: SideName) -> tuple[Call, ...]:
        return self.calls_a if side == "a" else self.calls_b

    def unmatched(self, side: SideName) -> list[Call]:
        matched = {call_pair[side].index for call_pair in self.call_pairs}
        return [call for call in self.calls(side) if call.index not in matched]

    @property
    def same_spelling(self) -> bool:
        return len(self.call_pairs) == len(self.calls_a) == len(self.calls_b)

    @property
    def differing(self) -> list[CallPair]:
        return [call_pair for call_pair in self.call_pairs if call_pair.differences]

    def suspects(self) -> tuple[Call | None, Call | None]:
        if self.differing and self.same_spelling:
            return self.differing[0].a, self.differing[0].b
        if self.same_spelling:
            return (self.calls_a[-1], self.calls_b[-1]) if self.call_pairs else (None, None)
        return self._suspect("a"), self._suspect("b")

    def _suspect(self, side: SideName) -> Call | None:
        calls = self.unmatched(side) or [call_pair[side] for call_pair in self.differing] or self.calls(side)
        permuting = [call for call in calls if self.only_moves and permutes(call)]
        # A call without operands, such as the zeros of a recurrent layer's first state, is the last to be blamed.
        return (permuting or [call for call in calls if call.inputs] or calls)[-1] if calls else None


_known: WeakKeyDictionary[ModelPair, dict[int, AlignedCalls]] = WeakKeyDictionary()
"""For the matcher's own regions, by index. Several steps ask for each."""


def align_calls(models: ModelPair, region: Region, cleared: Container[tuple[SideName, int]] = ()) -> AlignedCalls:
    """Calls that only move elements count only when there are no others, as do calls that an agreeing region clears."""
    if cleared or not any(region is each for each in models.regions[region.index : region.index + 1]):
        return _aligned(models, region, cleared)
    known = _known.setdefault(models, {})
    if region.index not in known:
        known[region.index] = _aligned(models, region, ())
    return known[region.index]


def _aligned(models: ModelPair, region: Region, cleared: Container[tuple[SideName, int]]) -> AlignedCalls:
    computing = {side: models.computing(region, side) for side in SIDES}
    only_moves = not any(computing.values())
    # A call that moves nothing, as dropout does in eval mode, still has a counterpart where the other side's computes.
    wanted = {label(call.place.op) for calls in computing.values() for call in calls}
    listed = {
        side: [call for call in region.subgraph(side).calls if only_moves or label(call.place.op) in wanted]
        for side in SIDES
    }
    listed["b"] = [call for call in listed["b"] if call.index not in models.absorbed]
    doubtful = {side: [call for call in listed[side] if (side, call.index) not in cleared] for side in SIDES}
    calls_a, calls_b = (tuple((doubtful if any(doubtful.values()) else listed)[side]) for side in SIDES)

    rows: dict[Hashable, np.ndarray] = {}

    def scores(row: int, columns: slice) -> np.ndarray:
        """A loop makes long regions of a few kinds of calls."""
        call = calls_a[row]
        if (kind := (call.place.op, call.fragment and call.fragment.op_types)) not in rows:
            rows[kind] = np.array([float(alike(call, other)) for other in calls_b])
        return rows[kind][columns]

    pairs = align(len(calls_a), len(calls_b), scores)
    return AlignedCalls(
        calls_a, calls_b, tuple(_call_pairs(models, calls_a[i], calls_b[j]) for i, j in pairs), only_moves
    )


def _call_pairs(models: ModelPair, a: Call, b: Call) -> CallPair:
    rank = len(models.graphs["a"].shape(a.inputs[0])) if a.inputs else 0
    return CallPair(a, b, tuple(differences(a, b, rank)))


def place_of(call: Call | None) -> Place | None:
    return call.place if call else None


def permutes(call: Call) -> bool:
    return label(call.place.op) == "transpose" or (call.fragment is not None and "Transpose" in call.fragment.op_types)
