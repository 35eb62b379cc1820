"""Recognise calls with one ONNX form and equal operands, which agree without being run."""

from collections.abc import Mapping

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Region
from onnxdiff.evaluation.evaluator import Evaluator


def corresponding_operands(sides: tuple[Evaluator, Evaluator], a: Call, b: Call) -> list[tuple[str, str]] | None:
    """The operands that must be equal for the results to be. None unless both calls passed the audit with one form."""
    if a.fragment is None or b.fragment is None or a.random or b.random:
        return None
    (form_a, order_a), (form_b, order_b) = a.fragment.form, b.fragment.form
    if form_a != form_b or sides[0].audits[a.index].result != "clean" or sides[1].audits[b.index].result != "clean":
        return None
    return [(a.inputs[x], b.inputs[y]) for x, y in zip(order_a, order_b, strict=True)]


def same_stored(sides: tuple[Evaluator, Evaluator], weights: Mapping[str, np.ndarray], a: str, b: str) -> bool:
    """For parameters and constants. `weights` replace some of A's."""
    first, second = sides[0].capture, sides[1].capture
    if {first.values[a].kind, second.values[b].kind} - {"parameter", "constant"}:
        return False
    return same_bits(weights[a] if a in weights else first.tensors[a], second.tensors[b])


def is_plain(sides: tuple[Evaluator, Evaluator], region: Region) -> bool:
    """Whether its two values have one shape and one order of elements."""
    shape_a, shape_b = sides[0].capture.values[region.a.output].shape, sides[1].capture.values[region.b.output].shape
    return shape_a == shape_b == region.layout.shape and region.layout.keeps_order
