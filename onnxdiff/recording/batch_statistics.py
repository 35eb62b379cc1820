"""Build the ONNX form of a train-mode normalisation, which exporters write as inference."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdiff.core import protos
from onnxdiff.core.converter import Statistics, Traits
from onnxdiff.core.fragment import OPSET
from onnxdiff.recording.replay import NativeStep
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.runtime import IR_VERSION


class _Builder:
    def __init__(self, dtype: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._dtype = dtype

    def add(self, op: str, *inputs: str, results: int = 1, **attributes: object) -> list[str]:
        outputs = [f"t{len(self.nodes)}.{index}" for index in range(results)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))  # type: ignore[arg-type]
        return outputs

    def one(self, op: str, *inputs: str, **attributes: object) -> str:
        return self.add(op, *inputs, **attributes)[0]  # type: ignore[arg-type]

    def constant(self, value: object, dtype: str | None = None) -> str:
        self.constants.append(numpy_helper.from_array(np.array(value, dtype or self._dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def cast(self, value: str, found: str, wanted: str) -> str:
        return value if found == wanted else self.one("Cast", value, to=protos.element_type(wanted))


def measured(spec: Statistics, step: NativeStep) -> Statistics:
    """With the divisor that this call's kernel really gives the running variance.

    Paddle's is n on a CPU, and on a GPU n - 1 for the shapes that it hands to cuDNN. So the call is replayed at its
    own shape, on zeros and twos, whose mean and variance any kernel sums exactly. The audit then checks the answer.
    """
    shape = step.traits[0].shape
    axes = [len(shape) - 1 if spec.channels_last else 1, *[0] * spec.per_instance]
    arranged = [*(shape[axis] for axis in axes), *(n for axis, n in enumerate(shape) if axis not in axes)]
    count = prod(arranged[len(axes) :])
    if spec.mean not in step.unreturned or spec.variance not in step.unreturned or count < 2:
        return spec
    even = count - count % 2
    values = np.append(np.arange(even) % 2 * 2, [1] * (count % 2)).astype(step.traits[0].dtype)
    x = np.moveaxis(np.broadcast_to(values.reshape(arranged[len(axes) :]), arranged), range(len(axes)), axes)
    try:
        results = step([x, *(np.zeros(each.shape, each.dtype) for each in step.traits[1:])], None, False)
    except Exception:
        return spec
    written = dict(zip(step.unreturned, results[-len(step.unreturned) :], strict=True))
    # The mean is 1, so its update is the batch's share as the kernel rounded it.
    share, taken = (float(np.median(written[position].astype(np.float64))) for position in (spec.mean, spec.variance))
    if not share or 1 / count < tolerances.ARITHMETIC * formats.unit_of([written[spec.variance]]):
        return spec
    return replace(spec, unbiased=taken / share * count / even > 1 + 0.5 / (count - 1))


def statistics_model(spec: Statistics, operands: Sequence[Traits], written: Sequence[int]) -> onnx.ModelProto:
    """Gives the result, and then the new value of each written operand."""
    shape, rank = operands[0].shape, len(operands[0].shape)
    dtype = "float64" if operands[0].dtype == "float64" else "float32"
    graph = _Builder(dtype)
    names = [graph.cast(f"x{index}", each.dtype, dtype) for index, each in enumerate(operands)]
    x, moved = names[0], spec.channels_last and rank > 2
    channels = shape[-1 if moved else 1]
    if moved:
        x = graph.one("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    scale, shift, mean, variance = (
        graph.constant([default] * channels) if position is None else names[position]
        for position, default in ((spec.scale, 1), (spec.shift, 0), (spec.mean, 0), (spec.variance, 1))
    )
    count = prod(shape) // max(1, channels * (shape[0] if spec.per_instance else 1))
    correction = count / (count - 1) if spec.unbiased and count > 1 else 1.0
    # ONNX Runtime writes the new statistics over the old, so it must be given copies.
    mean = graph.one("Neg", graph.one("Neg", mean))
    variance = graph.one("Div", variance, graph.constant(correction))
    y, mean, variance = (_per_instance if spec.per_instance else _per_batch)(
        graph, spec, rank, x, scale, shift, mean, variance
    )
    if moved:
        y = graph.one("Transpose", y, perm=[0, *range(2, rank), 1])
    results = {0: y, spec.mean: mean, spec.variance: graph.one("Mul", variance, graph.constant(correction))}
    outputs = [
        helper.make_value_info(
            graph.cast(results[position], dtype, operands[position].dtype),
            protos.tensor_type(operands[position].shape, operands[position].dtype),
        )
        for position in (0, *written)
    ]
    inputs = [helper.make_value_info(f"x{i}", protos.tensor_type(x.shape, x.dtype)) for i, x in enumerate(operands)]
    whole = helper.make_graph(graph.nodes, "statistics", inputs, outputs, graph.constants)
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _per_batch(graph: _Builder, spec: Statistics, rank: int, *operands: str) -> list[str]:
    settings = {"epsilon": float(spec.epsilon), "momentum": float(spec.kept), "training_mode": 1}
    return graph.add("BatchNormalization", *operands, results=3, **settings)


def _per_instance(graph: _Builder, spec: Statistics, rank: int, *operands: str) -> list[str]:
    x, scale, shift, *old = operands
    within, across = (graph.constant(axes, "int64") for axes in ([*range(2, rank)], [0, *range(2, rank)]))
    centred = graph.one("Sub", x, graph.one("ReduceMean", x, within))
    seen = [graph.one("ReduceMean", each, across, keepdims=0) for each in (x, graph.one("Mul", centred, centred))]
    kept, taken = graph.constant(spec.kept), graph.constant(1 - spec.kept)
    new = [
        graph.one("Add", graph.one("Mul", before, kept), graph.one("Mul", now, taken))
        for before, now in zip(old, seen, strict=True)
    ]
    return [graph.one("InstanceNormalization", x, scale, shift, epsilon=float(spec.epsilon)), *new]
