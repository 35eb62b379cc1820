"""Pair a complex weight with the real and imaginary parts that the other side holds.

The parts are two tensors, known by their names or by the complex value that is made of them, or else one tensor with
a first or last axis of two. Weights of one shape pair in the order that they ran.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations

import numpy as np

from onnxdiff.core.arrays import same_values
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Shape
from onnxdiff.match.slices import WeightSlice
from onnxdiff.match.uses import Use

Uses = Mapping[int, list[Use]]
_NAMES = (("real", "imag"), ("real", "imaginary"), ("re", "im"), ("r", "i"))


def lone_complex(graph: Graph, other: Graph) -> list[str]:
    """The complex parameters of which the other side has none as large."""
    sizes = {other.size(name) for name in _parameters(other, "complex")}
    return [name for name in _parameters(graph, "complex") if graph.size(name) not in sizes]


def pair_parts(graph: Graph, uses: Uses, other: Graph, other_uses: Uses) -> Iterator[tuple[Use, Use]]:
    """Uses of a part of this graph's complex weights, each with a use of the other side's real tensor."""
    by_shape: dict[Shape, list[str]] = defaultdict(list)
    for name in lone_complex(graph, other):
        by_shape[graph.shape(name)].append(name)
    for shape, names in by_shape.items():
        holders = [*_holders(other, shape)]
        if len(holders) != len(names):
            continue  # Which belongs to which would be a guess.
        for name, parts in zip(names, holders, strict=True):
            for part, index in parts.items():
                own = _uses_of(uses, replace(WeightSlice.at(name, index), in_parts=True))
                theirs = _uses_of(other_uses, WeightSlice(part, other.shape(part)))
                # Written out, a complex product reads each part twice.
                for number in range(max(len(own), len(theirs)) if own and theirs else 0):
                    yield own[number % len(own)], theirs[number % len(theirs)]


def _uses_of(uses: Uses, piece: WeightSlice) -> list[Use]:
    found = (use for listed in uses.values() for use in listed if use.piece.parameter == piece.parameter)
    return [Use(use.call, piece, "other") for use in found]


def _parameters(graph: Graph, dtype: str) -> list[str]:
    read = (graph.capture.values[name] for call in graph.calls for name in call.inputs)
    return list(dict.fromkeys(x.name for x in read if x.kind == "parameter" and x.dtype.startswith(dtype)))


def _holders(graph: Graph, shape: Shape) -> Iterator[dict[str, np.ndarray]]:
    """For each complex weight of this shape: its real tensors, and where their elements lie in it."""
    index = np.arange(2 * np.prod(shape, dtype=int)).reshape(*shape, 2)
    floats = _parameters(graph, "float")
    alike = [name for name in floats if graph.shape(name) == shape]
    couples = _joined(graph, shape, alike) | _named(alike)
    for name in floats:
        if name in couples and couples.get(couples[name]) != name:
            yield {name: index[..., 0], couples[name]: index[..., 1]}
        elif graph.shape(name) == index.shape:
            yield {name: index}
        elif graph.shape(name) == (2, *shape):
            yield {name: np.moveaxis(index, -1, 0)}


def _named(names: list[str]) -> dict[str, str]:
    """From `weight_real` to `weight_imag`."""
    return {
        name: other
        for name in names
        for first, second in _NAMES
        for found in re.finditer(first, name)
        if (other := name[: found.start()] + second + name[found.end() :]) in names
    }


def _joined(graph: Graph, shape: Shape, names: list[str]) -> dict[str, str]:
    """The same by the values, which covers every spelling of `x + 1j * y`."""
    tensors, couples = graph.capture.tensors, {}
    for value in (x for call in graph.calls for x in call.outputs if x in graph.fixed):
        if graph.shape(value) == shape and graph.capture.values[value].dtype.startswith("complex"):
            read = dict.fromkeys(x for call in graph.behind([value]) for x in call.inputs if x in names)
            for first, second in permutations(read, 2):
                if same_values(tensors[first] + 1j * tensors[second], tensors[value]):
                    couples[first] = second
                    break
    return couples
