"""Run one call with the operands of its convolutions and matrix products rounded."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import onnx

from onnxdiff.core.fragment import Fragment
from onnxdiff.core.protos import names_read
from onnxdiff.explaining.modes import ReducedPrecision
from onnxdiff.reference.runtime import run_node

PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})

Shake = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""Takes a product's result, the root of the summed squares of its terms, and their number."""


def run_products(
    fragment: Fragment,
    inputs: Sequence[np.ndarray],
    fixed: Sequence[bool],
    mode: ReducedPrecision | None,
    shake: Shake | None,
) -> tuple[np.ndarray, ...]:
    """Node by node, since an operand may be made inside the call, as attention's is. `fixed` marks the weights."""
    graph, opsets = fragment.model.graph, fragment.model.opset_import
    if mode and mode.stores:
        # One exporter makes a bias an operand of the product, and another adds it afterwards.
        inputs = [mode.round(x) if is_weight else x for x, is_weight in zip(inputs, fixed, strict=True)]
    values = {**fragment.constants, **{value.name: x for value, x in zip(graph.input, inputs, strict=True)}}
    varying = {value.name for value, is_weight in zip(graph.input, fixed, strict=True) if not is_weight}
    for node in graph.node:
        operands = {name: values[name] for name in names_read(node) if name in values}
        if mode and node.op_type in PRODUCTS:
            names = [name for name in (node.input if mode.stores else node.input[:2]) if name]
            if mode.reach == "weights":
                names = [name for name in names if name not in varying] or names
            operands |= {name: mode.round(operands[name]) for name in names}
        results = run_node(node, opsets, operands)
        if shake and node.op_type in PRODUCTS and results[0].dtype.kind == "f":
            [squares] = run_node(node, opsets, {name: np.square(x) for name, x in operands.items()})
            results = (shake(results[0], np.sqrt(np.abs(squares)), _terms(node, operands)),)
        values.update(zip(filter(None, node.output), results, strict=True))
        if not varying.isdisjoint(operands):
            varying.update(node.output)
    return tuple(values[value.name] for value in graph.output)


def round_matrices(inputs: Sequence[np.ndarray], fixed: Sequence[bool], mode: ReducedPrecision) -> list[np.ndarray]:
    """For a call that cannot be opened. What has fewer than two axes is taken for a bias."""
    weights_only = mode.reach == "weights" and any(fixed)
    return [
        mode.round(x) if (x.ndim > 1 or mode.stores) and (is_weight or not weights_only) else x
        for x, is_weight in zip(inputs, fixed, strict=True)
    ]


def _terms(node: onnx.NodeProto, operands: dict[str, np.ndarray]) -> int:
    """About how many products make one element."""
    if node.op_type.startswith("Conv"):
        return prod(operands[node.input[1]].shape[1:])
    return prod(operands[node.input[0]].shape[-1:])
