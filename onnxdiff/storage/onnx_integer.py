"""Spell a file's integer operators as float operators between DequantizeLinear and QuantizeLinear nodes.

Every way to quantise then has one form. A node that has no rule here, or does not fit its rule, stays as it is.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.storage.onnx_file import OnnxFile

_NOT_IN_FLOAT = ("channels_last", "opset")


def as_qdq(file: OnnxFile) -> OnnxFile:
    spelling = _Spelling(file)
    for node in file.model.graph.node:
        rule, operands = _RULES.get(node.op_type), [*node.input, *[""] * 9]
        if not rule or protos.attributes(node).get("channels_last") or not rule(spelling, node, operands):
            spelling.nodes.append(node)
    return replace(file.with_nodes(spelling.nodes, spelling.stored), ranges=spelling.ranges)


class _Spelling:
    """Each rule adds the nodes that stand for one node, or adds none and gives False."""

    def __init__(self, file: OnnxFile) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored, self.ranges = dict(file.stored), dict(file.ranges)
        self._makers = {name: node for node in file.model.graph.node for name in node.output}
        self._made: dict[str, onnx.NodeProto] = {}
        """The float operators that the rules have made, by their results."""

    def linear(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        """The operands come in threes, and then the result's scale and zero point."""
        count = 2 if node.op_type in ("QLinearAdd", "QLinearMul", "QLinearMatMul") else 1
        operands = [self._real(names[3 * n : 3 * n + 3], axis=-1) for n in range(count)]
        return self._operator(node, operands, names[3 * count : 3 * count + 2])

    def concat(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        return self._operator(node, [self._real(names[n : n + 3]) for n in range(2, len(node.input), 3)], names[:2])

    def biased(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        """The bias has the product of the two operands' scales."""
        given, is_gemm = protos.attributes(node), node.op_type == "QGemm"
        bias, result = (names[6], names[7:9]) if is_gemm else (names[8], names[6:8])
        if not self.stored.keys() >= {names[1], names[4]}:
            return False
        operands = [self._real(names[:3]), self._real(names[3:6], axis=int(is_gemm and not given.get("transB")))]
        if bias:
            scale = self.stored[names[1]] * self.stored[names[4]] * np.float32(given.get("alpha", 1))
            operands.append(self._real([bias, self._store(f"{node.output[0]}:scale", scale), ""], axis=-1))
        return self._operator(node, operands, result)

    def rescaled(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        """Dynamic quantisation: an integer product, cast to float, times the product of the two scales."""
        cast, scales = self._makers.get(names[0]), self._makers.get(names[1])
        if not (cast and scales and (cast.op_type, scales.op_type) == ("Cast", "Mul")):
            return False
        product = self._makers.get(cast.input[0])
        if not product or product.op_type not in ("MatMulInteger", "ConvInteger"):
            return False
        x, w, x_zero, w_zero = [*product.input, "", ""][:4]
        x_scale, w_scale = scales.input
        if x in self._makers and w_scale in self._makers[x].output:
            x_scale, w_scale = w_scale, x_scale
        if product.op_type == "ConvInteger" and np.size(self.stored.get(w_scale, 1)) > 1:
            return False
        operands = [self._real([x, x_scale, x_zero]), self._real([w, w_scale, w_zero], axis=-1)]
        return self._operator(product, operands, output=node.output[0])

    def added_bias(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        """ConvInteger takes no bias, so the quantiser reshapes it and adds it to the result."""
        product, shaped = self._made.get(names[0]), self._makers.get(names[1])
        if not (product and shaped and (product.op_type, shaped.op_type) == ("Conv", "Reshape")):
            return False
        shape = self.stored.get(shaped.input[1], np.zeros(0)).tolist()
        if shape != [1, -1, *[1] * (len(shape) - 2)] or np.ndim(self.stored.get(shaped.input[0], 0)) != 1:
            return False
        return self._operator(product, [*product.input, shaped.input[0]], output=node.output[0])

    def dynamic_product(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        rounded = [f"{node.output[0]}:{part}" for part in ("integers", "scale", "zero")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", names[:1], rounded))
        return self._product(node, self._real(rounded), self._real(names[1:4], axis=-1), names[4])

    def product_to_float(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        return self._product(node, self._real(names[0:6:2]), self._real(names[1:6:2], axis=-1), names[6])

    def few_bits(self, node: onnx.NodeProto, names: Sequence[str]) -> bool:
        """Each row of the packed weight is a column of the matrix, in blocks that have one scale each."""
        given, (x, packed, scales, zeros, groups, bias) = protos.attributes(node), names[:6]
        bits, columns = given.get("bits", 4), given["N"]
        if groups or 8 % bits or not self.stored.keys() >= {packed, scales, zeros or scales}:
            return False
        scale = self.stored[scales].reshape(columns, -1)
        zero = self.stored[zeros].reshape(columns, -1) if zeros else np.full(scale.shape, 2 ** (bits - 1))
        if zero.dtype == np.uint8:
            zero = protos.unpacked(zero, bits)[:, : scale.shape[1]]
        weight = protos.unpacked(self.stored[packed].reshape(columns, -1), bits)[:, : given["K"]]
        parts = {"integers": weight, "scale": scale, "zero": zero}
        stored = [self._store(f"{packed}:{part}", array.T) for part, array in parts.items()]
        self.ranges[stored[0]] = (0, 2**bits - 1)
        return self._product(node, x, self._real(stored, axis=0, block_size=given["block_size"]), bias)

    def _store(self, name: str, array: np.ndarray) -> str:
        self.stored[name] = np.asarray(array)
        return name

    def _real(self, operands: Sequence[str], **attributes: Any) -> str:
        name = f"{operands[0]}:{len(self.nodes)}"
        self.nodes.append(helper.make_node("DequantizeLinear", operands, [name], **attributes))
        return name

    def _product(self, node: onnx.NodeProto, x: str, weight: str, bias: str) -> bool:
        product = f"{node.output[0]}:product" if bias else node.output[0]
        self.nodes.append(helper.make_node("MatMul", [x, weight], [product], _own_name(node)))
        if bias:
            self.nodes.append(helper.make_node("Add", [product, bias], node.output, _own_name(node)))
        return True

    def _operator(
        self, node: onnx.NodeProto, operands: Sequence[str], grid: Sequence[str] = ("",), output: str = ""
    ) -> bool:
        """`grid` names the scale and the zero point of the result, if that is quantised."""
        operator = node.op_type.removeprefix("QLinear").removeprefix("Q").removesuffix("Integer")
        result = f"{node.output[0]}:result" if grid[0] else output or node.output[0]
        self.nodes.append(helper.make_node(operator, operands, [result], _own_name(node)))
        self.nodes[-1].attribute.extend(each for each in node.attribute if each.name not in _NOT_IN_FLOAT)
        self._made[result] = self.nodes[-1]
        if grid[0]:
            self.nodes.append(helper.make_node("QuantizeLinear", [result, *grid], node.output))
        return True


def _own_name(node: onnx.NodeProto) -> str:
    """The name that the node had before ONNX Runtime's quantiser replaced it."""
    return re.sub(r"_quant$|_Q\d$", "", node.name)


_LINEAR = ("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_RULES: dict[str, Callable[[_Spelling, onnx.NodeProto, Sequence[str]], bool]] = {
    **{f"QLinear{operator}": _Spelling.linear for operator in _LINEAR},
    "QLinearConcat": _Spelling.concat,
    "QLinearConv": _Spelling.biased,
    "QGemm": _Spelling.biased,
    "Add": _Spelling.added_bias,
    "Mul": _Spelling.rescaled,
    "DynamicQuantizeMatMul": _Spelling.dynamic_product,
    "MatMulIntegerToFloat": _Spelling.product_to_float,
    "MatMulNBits": _Spelling.few_bits,
}
