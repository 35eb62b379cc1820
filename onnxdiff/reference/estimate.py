"""A node that has no rule is run as it is, and bounded like an opaque call."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.opaque import bound_opaque
from onnxdiff.reference.runtime import has_loop, run_node


def estimate(
    node: onnx.NodeProto,
    opsets: Sequence[onnx.OperatorSetIdProto],
    operands: Mapping[str, Bounded],
    dtypes: Mapping[str, str],
) -> list[tuple[Bounded, str]]:
    """Each named output with its dtype. `operands` holds all that the node reads."""
    if not all(isinstance(operand, Bounded) for operand in operands.values()):
        raise NotEvaluable(f"{node.op_type} on a sequence cannot be evaluated")
    if node.op_type == "GridSample":
        # A kernel adds 1 to each coordinate, and rounds there.
        grid, unit = operands[node.input[1]], formats.unit_roundoff(dtypes[node.input[1]])
        operands = {**operands, node.input[1]: Bounded(grid.value, grid.radius + tolerances.ARGUMENT * unit)}
    result_types: list[str] = []

    def run(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        inputs = dict(zip(operands, arrays, strict=True))
        try:
            results = run_node(node, opsets, inputs)
        except NotEvaluable:
            if has_loop(node.SerializeToString()):
                raise  # The slow evaluator has no cap.
            if result_types and any(array.dtype.name != dtypes[name] for name, array in inputs.items()):
                raise  # A float64 run only refines the bound, and is not worth the slow evaluator.
            results = _run_in_python(node, opsets, inputs)
        if not result_types:
            result_types.extend(result.dtype.name for result in results)
        return results

    results = bound_opaque(run, list(operands.values()), [dtypes[name] for name in operands])
    return list(zip(results, result_types, strict=True))


def _run_in_python(
    node: onnx.NodeProto, opsets: Sequence[onnx.OperatorSetIdProto], inputs: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, ...]:
    from onnx.reference import ReferenceEvaluator

    sources = [onnx.ValueInfoProto(name=name) for name in inputs]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    try:
        graph = onnx.helper.make_graph([node], "node", sources, results)
        evaluator = ReferenceEvaluator(graph, opsets={entry.domain: entry.version for entry in opsets})
        return tuple(np.asarray(result) for result in evaluator.run(None, dict(inputs)))
    except Exception as error:  # Its operators raise whatever NumPy does.
        raise NotEvaluable(f"{node.op_type} cannot be evaluated: {error}") from error
