"""One pass over a graph that drops what does nothing and computes what is constant.

1. A node that passes its input through becomes another name for that input.
2. An `If` on a constant is replaced by its branch.
3. A node whose inputs are constant, or that reads only a static shape, becomes a constant, unless that is large
   or has lost more digits than a constant's error bound allows.
4. Every other node is kept, with its default attributes written out and without a convolution's bias of zeros.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.core.arrays import is_float, real
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.runtime import run_node

_LARGEST_NEW_CONSTANT = 16384
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,)), "Pow": (1, (1,))}
"""The operand that changes nothing, and the positions where it may stand."""
_NOTHING_AT_EQUAL_SHAPE = {"Reshape", "Expand", "Flatten", "Squeeze", "Tile"}
_WINDOWED = {"Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"}
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


class Folder:
    def __init__(self, opsets: Sequence[onnx.OperatorSetIdProto]) -> None:
        self.opsets = opsets
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.types: dict[str, onnx.TypeProto] = {}
        self.aliases: dict[str, str] = {}

    def resolve(self, name: str) -> str:
        return self.aliases.get(name, name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return protos.static_shape(self.types.get(name))

    def element(self, name: str) -> int:
        return self.types[name].tensor_type.elem_type if name in self.types else onnx.TensorProto.UNDEFINED

    def add_constant(self, name: str, array: np.ndarray) -> None:
        self.constants[name] = array
        self.types[name] = protos.tensor_type(array.shape, array.dtype)

    def add_graph(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self.add_constant(tensor.name, protos.to_array(tensor))
        read = {name for node in graph.node for name in protos.names_read(node)} | {v.name for v in graph.output}
        for node in graph.node:
            if node.op_type == "Dropout" and read.isdisjoint(node.output[1:]):
                node = helper.make_node("Dropout", node.input, node.output[:1], **protos.attributes(node))
            self.add_node(node)

    def add_node(self, node: onnx.NodeProto) -> None:
        node = protos.renamed(node, self.resolve)
        if node.op_type == "CastLike" and self.element(node.input[1]):
            node = helper.make_node("Cast", node.input[:1], node.output, to=self.element(node.input[1]))
        if node.op_type == "If" and node.input[0] in self.constants:
            branch = protos.attributes(node)["then_branch" if self.constants[node.input[0]].item() else "else_branch"]
            self.add_graph(branch)
            for name, value in zip(node.output, branch.output, strict=True):
                self.aliases[name] = self.resolve(value.name)
            return
        while node.input and not node.input[-1]:
            node.input.pop()
        bias = self.constants.get(node.input[-1]) if node.op_type in ("Conv", "ConvTranspose") else None
        if len(node.input) == 3 and bias is not None and not bias.any():
            node.input.pop()
        # paddle2onnx writes one for an adaptive pooling that enlarges. Dividing by it would end the process.
        if any(each.name == "strides" and 0 in each.ints for each in node.attribute):
            raise NotEvaluable(f"its {node.op_type} has a stride of zero")
        schema = self._schema(node)
        self._infer(node, schema)
        if (source := self._passed_through(node)) is not None:
            self.aliases[node.output[0]] = source
        elif (arrays := self._fold(node)) is not None:
            for name, array in zip(filter(None, node.output), arrays, strict=True):
                self.add_constant(name, array)
        else:
            self._fill_defaults(node, schema)
            self.nodes.append(node)

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        version = next((entry.version for entry in self.opsets if entry.domain == node.domain), 1)
        try:
            return onnx.defs.get_schema(node.op_type, version, node.domain)
        except onnx.defs.SchemaError:
            return None

    def _infer(self, node: onnx.NodeProto, schema: onnx.defs.OpSchema | None) -> None:
        names = set(protos.names_read(node))
        if schema is None or not all(name in self.types for name in node.input if name):
            return
        types = {name: self.types[name] for name in names & self.types.keys()} | {"": onnx.TypeProto()}
        small = [name for name in names & self.constants.keys() if self.constants[name].size <= 1024]
        data = {name: protos.to_tensor(self.constants[name], name) for name in small}
        try:
            self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, list(self.opsets))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return  # Types only help the folding. Whether the node can run is for the audit to find.

    def _passed_through(self, node: onnx.NodeProto) -> str | None:
        op, inputs = node.op_type, node.input
        if not inputs or len(node.output) != 1:
            return None
        shape = self.shape(node.output[0])
        if op in _NEUTRAL and shape is not None:
            neutral, positions = _NEUTRAL[op]
            for position in positions:
                operand, other = self.constants.get(inputs[position]), inputs[1 - position]
                if operand is not None and np.all(operand == neutral) and self.shape(other) == shape:
                    return other
        training = self.constants.get(inputs[2], True) if op == "Dropout" and len(inputs) > 2 else False
        unchanged = (
            op == "Identity"
            or (op == "Dropout" and not training)
            or (op == "Cast" and protos.attributes(node)["to"] == self.element(inputs[0]))
            or (op in ("Concat", "Sum", "Max", "Min") and len(inputs) == 1)
            or (op in _NOTHING_AT_EQUAL_SHAPE and shape is not None and shape == self.shape(inputs[0]))
        )
        return inputs[0] if unchanged else None

    def _fold(self, node: onnx.NodeProto) -> Sequence[np.ndarray] | None:
        op, given = node.op_type, protos.attributes(node)
        if op == "Constant":
            ((kind, value),) = given.items()
            return [np.asarray(value, np.float32 if "float" in kind else np.int64 if "int" in kind else None)]
        if op in ("Shape", "Size") and (shape := self.shape(node.input[0])) is not None:
            return [np.array(prod(shape) if op == "Size" else shape[given.get("start") : given.get("end")], np.int64)]
        if op in RANDOM or op == "Dropout" or not all(name in self.constants for name in protos.names_read(node)):
            return None
        inputs = {name: self.constants[name] for name in node.input if name}
        if op == "Cast":
            return [inputs[node.input[0]].astype(protos.numpy_type(given["to"]))]
        limit = max(_LARGEST_NEW_CONSTANT, sum(array.size for array in inputs.values()))
        if any(prod(self.shape(name) or ()) > limit for name in node.output):
            return None
        try:
            arrays = run_node(node, self.opsets, inputs)
        except NotEvaluable:
            return None
        too_large = any(array.size > limit for array in arrays)
        return None if too_large or _loses_digits(op, [inputs[x] for x in node.input if x], arrays[0]) else arrays

    def _fill_defaults(self, node: onnx.NodeProto, schema: onnx.defs.OpSchema | None) -> None:
        if schema is None:
            return
        given = protos.attributes(node)
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        if node.op_type in _WINDOWED:
            kernel = given.get("kernel_shape") or (self.shape(node.input[1]) or ())[2:]
            lists = {"kernel_shape": list(kernel), "strides": [1] * len(kernel), "dilations": [1] * len(kernel)}
            if given.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in given:
                lists["pads"] = [0, 0] * len(kernel)
            defaults |= {k: helper.make_attribute(k, v) for k, v in lists.items() if v and k in schema.attributes}
        node.attribute.extend(default for name, default in defaults.items() if name not in given)


def _loses_digits(op: str, operands: Sequence[np.ndarray], result: np.ndarray) -> bool:
    """As where a grid from -1 to 1 passes zero, or a range adds up a rounded step. The rules know those errors."""
    if op not in ("Add", "Sub", "Range") or not is_float(result.dtype) or result.size < 2:
        return False
    rounded = [np.abs(x) * ~formats.is_short(x, result.dtype.name) for x in map(real, operands)]
    if op == "Range":
        return bool(rounded[0] or rounded[-1])
    return any((size > tolerances.CONSTANT * np.abs(real(result))).any() for size in rounded)
