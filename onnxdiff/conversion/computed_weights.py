"""Weights that a layer computes from other parameters, under `weight_norm` or `spectral_norm`.

They are known by their values, not by their names or calls, so every framework's spelling of the two is covered.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np

from onnxdiff.conversion.formulas import Formula, entry, evaluated, reshaped, substituted, transposed
from onnxdiff.core.arrays import gap, is_float, real, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import squeezed
from onnxdiff.reference import tolerances


@dataclass(frozen=True)
class ComputedWeight:
    kind: Literal["weight_norm", "spectral_norm"]
    formula: Formula
    """In its own side's keys."""
    matrix: str
    vectors: tuple[str, ...]
    """The lengths, or the two singular vectors."""
    axes: str = ""
    """Those that `weight_norm` sums over, as further arguments."""


def computed_weights(graph: Graph) -> dict[str, ComputedWeight]:
    """By the name of the value."""
    capture = graph.capture
    found: dict[str, ComputedWeight] = {}
    made_of = {name: {name} for name, value in capture.values.items() if value.kind == "parameter"}
    for call in (call for call in graph.calls if call.inputs and all(name in made_of for name in call.inputs)):
        leaves = set().union(*(made_of[name] for name in call.inputs))
        made_of |= dict.fromkeys(call.outputs, leaves)
        value = call.outputs[0]
        if len(leaves) in (2, 3) and value not in graph.parameter_views and found.keys().isdisjoint(call.inputs):
            for candidate in _candidates(graph, value, sorted(leaves, key=lambda name: (-graph.size(name), name))):
                if _close(evaluated(candidate.formula, capture.tensors).read(), capture.tensors[value]):
                    found[value] = candidate
                    break
    return found


def as_parameters(graph: Graph, weights: Mapping[str, ComputedWeight]) -> Graph:
    """The graph of a model that stores these weights, and so can be paired like any other."""
    if not weights:
        return graph
    capture = graph.capture
    calls = tuple(
        call if weights.keys().isdisjoint(call.outputs) else replace(call, outputs=()) for call in capture.calls
    )
    values = {**capture.values, **{name: replace(capture.values[name], kind="parameter") for name in weights}}
    return Graph(replace(capture, calls=calls, values=values), graph.outputs)


def parts_for(
    own: ComputedWeight, wanted: Formula, others: Mapping[str, ComputedWeight], a: Capture, b: Capture
) -> dict[str, Formula]:
    """Formulas for the parameters behind one of A's weights, if any give it the value `wanted`.

    `wanted` may name B's computed weights. Where B has the same parts, they are kept, since training goes on from them.
    """
    whole = substituted(wanted, {name: each.formula for name, each in others.items()})
    for name, other in others.items():
        if entry(name) in wanted and other.kind == own.kind:
            for vectors in permutations(other.vectors):
                pairs = [(a.values[x], b.values[y]) for x, y in zip(own.vectors, vectors, strict=True)]
                if all(x.size == y.size for x, y in pairs):
                    parts = {x.name: reshaped(entry(y.name), y.shape, x.shape) for x, y in pairs}
                    parts[own.matrix] = wanted.replace(entry(name), entry(other.matrix))
                    if _close(*(evaluated(x, b.tensors).read() for x in (substituted(own.formula, parts), whole))):
                        return parts
    if own.kind == "spectral_norm":
        return {}
    lengths = f"norm({whole}{own.axes})"
    shapes = evaluated(lengths, b.tensors).shape, a.values[own.vectors[0]].shape
    return {own.matrix: whole, own.vectors[0]: reshaped(lengths, *shapes)}


def _candidates(graph: Graph, value: str, leaves: list[str]) -> Iterator[ComputedWeight]:
    (matrix, *vectors), shape = leaves, graph.shape(value)
    floats = all(is_float(graph.capture.values[name].dtype) for name in leaves)
    if not floats or len(shape) < 2 or graph.shape(matrix) != shape:
        return
    weight, sizes, every = entry(matrix), [graph.size(name) for name in vectors], range(len(shape))
    if any(len(squeezed(graph.shape(name))) > 1 for name in vectors):
        return
    for kept in (*every, None):
        rest = [axis for axis in every if axis != kept]
        length = 1 if kept is None else shape[kept]
        if sizes == [length]:
            axes = "".join(f", {axis}" for axis in rest)
            lengths = reshaped(entry(vectors[0]), graph.shape(vectors[0]), [length if x == kept else 1 for x in every])
            formula = f"{weight} * {lengths} / norm({weight}{axes})"
            yield ComputedWeight("weight_norm", formula, matrix, tuple(vectors), axes)
        for u, v in permutations(vectors) if kept is not None and len(vectors) == 2 else ():
            if (graph.size(u), graph.size(v)) == (length, graph.size(matrix) // length):
                rows = f"{transposed(weight, [kept or 0, *rest])}.reshape({length}, -1)"
                formula = f"{weight} / sum({entry(u)}.reshape(-1, 1) * {rows} * {entry(v)})"
                yield ComputedWeight("spectral_norm", formula, matrix, tuple(sorted(vectors)))


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    unit = 2.0 ** -tolerances.PRECISION[second.dtype.name]
    return rms(gap(real(first), real(second))) <= max(tolerances.VISIBLE, tolerances.FOLDED_WEIGHT * unit) * rms(second)
