"""Recognise calls with one ONNX form and equal operands, which agree without being run."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.linear import linear_of
from onnxdiff.core.regions import Region
from onnxdiff.core.views import view_of
from onnxdiff.evaluation.evaluator import Evaluator


class Operands(NamedTuple):
    a: str
    b: str
    transposed: bool = False
    """Two matrices that must be each other's transpose."""


def corresponding_operands(sides: tuple[Evaluator, Evaluator], a: Call, b: Call) -> list[Operands] | None:
    """The operands that must be equal for the results to be. None unless both calls passed the audit with one form."""
    if a.fragment is None or b.fragment is None or a.random or b.random:
        return None
    if sides[0].audits[a.index].result != "clean" or sides[1].audits[b.index].result != "clean":
        return None
    (form_a, order_a), (form_b, order_b) = a.fragment.form, b.fragment.form
    if form_a == form_b:
        return [Operands(a.inputs[x], b.inputs[y]) for x, y in zip(order_a, order_b, strict=True)]
    found = _of_linear_layers(a.fragment, b.fragment)
    return [Operands(a.inputs[x], b.inputs[y], transposed) for x, y, transposed in found] if found else None


def _of_linear_layers(a: Fragment, b: Fragment) -> list[tuple[int, int, bool]] | None:
    own, other = linear_of(a), linear_of(b)
    if not own or not other or (own.bias is None) != (other.bias is None) or a.inputs[own.data] != b.inputs[other.data]:
        return None
    biases = [] if own.bias is None or other.bias is None else [(own.bias, other.bias, False)]
    return [(own.data, other.data, False), (own.matrix, other.matrix, own.transposed != other.transposed), *biases]


def same_stored(sides: tuple[Evaluator, Evaluator], weights: Mapping[str, np.ndarray], operands: Operands) -> bool:
    """For parameters and constants. `weights` replace some of A's."""
    (a, b, transposed), first, second = operands, sides[0].capture, sides[1].capture
    if {first.values[a].kind, second.values[b].kind} - {"parameter", "constant"}:
        return False
    other = view_of(second.tensors, b)
    return view_of(weights if a in weights else first.tensors, a).has_bits_of(other.T if transposed else other)


def is_plain(sides: tuple[Evaluator, Evaluator], region: Region) -> bool:
    """Whether its two values have one shape and one order of elements."""
    shape_a, shape_b = sides[0].capture.values[region.a.output].shape, sides[1].capture.values[region.b.output].shape
    return shape_a == shape_b == region.layout.shape and region.layout.keeps_order
