"""Weights that one side packs into one matrix (q, k and v; gates) and the other keeps apart.

Which rows of a packed matrix belong together is read from the way its result is cut up afterwards.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxdiff.core.graph import Graph, moves
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.uses import Use
from onnxdiff.reference.evaluate import move

_MOST_STEPS = 24  # calls between a packed product and the last of its cuts


@dataclass
class Packing:
    sections: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a value cut from a packed result, the output features that it holds."""
    features: dict[int, int] = field(default_factory=dict)
    """For each call from a packed product to its cuts, the number of packed features."""


@dataclass(frozen=True)
class MatrixSizes:
    """The sizes of a graph's matrices."""

    levels: Mapping[int, int]
    """By call index, the most calls with matrices on a path up to and with that call."""
    by_level: Mapping[int, Counter[int]]
    overall: Counter[int]


def matrix_sizes(graph: Graph, uses: Mapping[int, list[Use]]) -> MatrixSizes:
    levels: dict[int, int] = {}
    by_level: dict[int, Counter[int]] = defaultdict(Counter)
    for call in graph.calls:
        sizes = [use.piece.size for use in uses.get(call.index, ()) if use.kind == "matrix"]
        before = (levels[graph.producer[value].index] for value in call.inputs if value in graph.producer)
        levels[call.index] = max(before, default=0) + bool(sizes)
        by_level[levels[call.index]].update(sizes)
    return MatrixSizes(
        levels, dict(by_level), Counter(size for sizes in by_level.values() for size in sizes.elements())
    )


def find_packing(graph: Graph, uses: Mapping[int, list[Use]], own: MatrixSizes, other: MatrixSizes) -> Packing:
    """Split only what the other side has no whole counterpart for: two packed matrices pair as they are."""
    packing = Packing()
    for index, listed in uses.items():
        matrices = [use for use in listed if use.kind == "matrix"]
        if len(matrices) != 1:
            continue
        here, there = _rivals(own, other, own.levels[index])
        if here[matrices[0].piece.size] > there[matrices[0].piece.size]:
            try:
                found = _follow(graph, matrices[0], uses, there)
            except NotEvaluable:
                continue
            packing.sections |= found.sections
            packing.features |= found.features
    return packing


def _rivals(own: MatrixSizes, other: MatrixSizes, level: int) -> tuple[Counter[int], Counter[int]]:
    """Each side may pack in another layer. So where the levels correspond, only one level's matrices count."""
    here, there = own.by_level[level], other.by_level.get(level, Counter())
    corresponds = max(own.by_level) == max(other.by_level, default=0) and sum(here.elements()) == sum(there.elements())
    return (here, there) if corresponds else (own.overall, other.overall)


def _follow(graph: Graph, use: Use, uses: Mapping[int, list[Use]], wanted: Counter[int]) -> Packing:
    """Label each element of the result with its feature, and follow the labels until they are cut apart."""
    count, result = use.piece.shape[0], use.call.outputs[0]
    shape = graph.shape(result)
    likely_axes = (1, -1) if len(use.piece.shape) > 2 else (-1, 1)
    axis = next((axis for axis in likely_axes if len(shape) > max(axis, 0) and shape[axis] == count), None)
    if axis is None:
        return Packing()
    along_axis = [count if position == axis % len(shape) else 1 for position in range(len(shape))]
    waiting = [(result, np.broadcast_to(np.arange(count, dtype=np.int32).reshape(along_axis), shape))]
    found = Packing(features={use.call.index: count})
    while waiting:
        value, labels = waiting.pop()
        rows = np.flatnonzero(np.bincount(labels.ravel(), minlength=count))
        if len(rows) < count and wanted[use.piece.size // count * len(rows)]:
            found.sections[value] = tuple(rows.tolist())
            continue
        for call in graph.consumers[value]:
            if len(found.features) > _MOST_STEPS or any(other.mixes_features for other in uses.get(call.index, ())):
                return Packing()
            found.features[call.index] = count
            if call.fragment is not None and moves(call) and len(call.inputs) == 1:
                waiting.extend(zip(call.outputs, move(call.fragment, [labels]), strict=True))
            elif graph.shape(call.outputs[0]) == labels.shape:
                waiting.append((call.outputs[0], labels))
            else:
                return Packing()
    return found if found.sections else Packing()
