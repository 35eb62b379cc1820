"""Build the ONNX form of a joined call: take each part's piece, run that part's own nodes, and join the results."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.core.capture import Value
from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.core.layout import Shape
from onnxdiff.errors import NotEvaluable
from onnxdiff.ranks.placement import Joined, Shard
from onnxdiff.reference.normalise import normalise

_REDUCTIONS = {"sum": "Add", "avg": "Add", "max": "Max", "min": "Min", "prod": "Mul", "product": "Mul"}


class Builder:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs, self._numbers = inputs, count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self.names: dict[str, str] = {value.name: f"x{at}" for at, value in reversed(list(enumerate(inputs)))}
        """The ONNX name of each joined value."""

    def node(self, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else f"c{next(self._numbers)}" for each in inputs]
        self._constants += [
            protos.to_tensor(x, y) for x, y in zip(inputs, names, strict=True) if not isinstance(x, str)
        ]
        self._nodes.append(helper.make_node(op, names, [result := f"t{next(self._numbers)}"], **attributes))
        return result

    def reshaped(self, name: str, shape: Shape) -> str:
        return self.node("Reshape", name, np.array(shape, np.int64), allowzero=int(0 in shape))

    def cut(self, name: str, start: int, shape: Shape) -> str:
        """The elements of a flat value from `start` on, in this shape."""
        return self.reshaped(self.node("Slice", name, np.array([start]), np.array([start + prod(shape)])), shape)

    def piece(self, value: Joined, part: int) -> str:
        name = self.names[value.name]
        if isinstance(value.placement, Shard):
            return self.node("Gather", name, value.positions[part], axis=value.placement.axis)
        if value.placement == "replicated":
            return name
        return self.cut(name, sum(prod(x) for other, x in value.shapes.items() if other < part), value.shapes[part])

    def join(self, value: Joined, pieces: Sequence[str]) -> str:
        if value.placement == "replicated":
            return pieces[0]
        if not isinstance(value.placement, Shard):
            return self.node("Concat", *(self.reshaped(each, (-1,)) for each in pieces), axis=0)
        axis, order = value.placement.axis, value.order
        whole = self.node("Concat", *pieces, axis=axis)
        return whole if (np.diff(order) == 1).all() else self.node("Gather", whole, order, axis=axis)

    def reduced(self, op: str, pieces: Sequence[str], dtype: str) -> str:
        if op not in _REDUCTIONS:
            raise NotEvaluable(f"the reduction {op} has no ONNX form")
        total = pieces[0]
        for each in pieces[1:]:
            total = self.node(_REDUCTIONS[op], total, each)
        return self.node("Div", total, np.array(len(pieces), dtype)) if op == "avg" else total

    def run(self, fragment: Fragment, operands: Sequence[str]) -> list[str]:
        if any(entry.domain or entry.version != OPSET for entry in fragment.model.opset_import):
            raise NotEvaluable("its ONNX form needs another operator set")
        graph, prefix = fragment.model.graph, f"f{next(self._numbers)}/"
        given: Mapping[str, str] = {x.name: operand for x, operand in zip(graph.input, operands, strict=True)}

        def rename(name: str) -> str:
            return given.get(name, prefix + name)

        self._constants += [protos.to_tensor(array, rename(name)) for name, array in fragment.constants.items()]
        self._nodes += [protos.renamed(node, rename) for node in graph.node]
        return [rename(value.name) for value in graph.output]

    def fragment(self, results: Sequence[str], values: Sequence[Value]) -> Fragment:
        inputs = [onnx.ValueInfoProto(name=f"x{position}") for position in range(len(self._inputs))]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph(self._nodes, "joined", inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        return normalise(model, *([(x.shape, x.dtype) for x in group] for group in (self._inputs, values)))
