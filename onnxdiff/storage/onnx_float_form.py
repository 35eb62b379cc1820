"""A quantised file as two things: the float model that it stands for, and the places where it rounds.

1. A stored tensor that is dequantised becomes a float weight.
2. A tensor that is quantised, and dequantised with the same scale, passes through an Identity node.
3. A range that starts at zero may stand for a Relu or a Relu6, which quantisers leave out since it does their work.

Any other DequantizeLinear stays as it is, and is judged as a node.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.reference import tolerances
from onnxdiff.storage.onnx_file import OnnxFile
from onnxdiff.storage.onnx_integer import as_qdq

MOVING = {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Tile"}
_SELECTING = MOVING | {"MaxPool", "DepthToSpace", "SpaceToDepth", "Split"}
_KEEPING_SIGNS = _SELECTING | {"Concat", "Add", "Mul", "Div", "Pad", "Resize", "AveragePool", "GlobalAveragePool"}
_KEEPING_SIGNS |= {"ReduceMean", "ReduceSum", "ReduceMax"}
_NEVER_NEGATIVE = {"Relu", "Clip", "Sigmoid", "HardSigmoid", "Softmax", "Exp", "Abs", "Sqrt", "Pow"}

Ceiling = Callable[[str], float]
"""For a quantised tensor whose range starts at zero: infinity to put a Relu before it, 6 for a Relu6, 0 for neither.

The file computes the same under each reading, so the model that it is compared with may choose.
"""


@dataclass(frozen=True, eq=False)
class Grid:
    """The values that a quantised tensor can take. Each array broadcasts to the tensor."""

    step: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Rounding:
    source: str
    """The tensor before it is rounded."""
    grid: Grid | None = None
    """None where it follows the data, or has several scales that only the nodes know."""
    nodes: tuple[onnx.NodeProto, ...] = ()
    """They round `source`. A weight has none."""
    weight: np.ndarray | None = None
    """As the file rounds it."""

    def stands_for(self, weight: np.ndarray) -> bool:
        """Whether the file's weight is this one, to within a step of its grid."""
        assert self.grid is not None and self.weight is not None
        slack = max(tolerances.LAST_BITS, np.finfo(self.weight.dtype).eps) * np.abs(self.weight)
        apart = np.abs(np.clip(weight, self.grid.low, self.grid.high) - self.weight)
        return bool((apart <= self.grid.step + slack).all())


@dataclass(frozen=True)
class FloatForm:
    file: OnnxFile
    roundings: Mapping[str, Rounding]
    """By the name of a stored weight, or of the result of an Identity node."""


def float_form(file: OnnxFile, ceiling: Ceiling = lambda _: np.inf) -> FloatForm:
    qdq = as_qdq(file)
    folding = _Folding(qdq, ceiling)
    for node in qdq.model.graph.node:
        real = folding.real(node.input[0], node) if node.op_type == "DequantizeLinear" else None
        folding.add(helper.make_node("Identity", [real], node.output) if real else node)
    folded = qdq.with_nodes(folding.nodes, folding.stored)
    return FloatForm(folded, folding.roundings)


class _Folding:
    def __init__(self, file: OnnxFile, ceiling: Ceiling) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored, self.roundings = dict(file.stored), dict[str, Rounding]()
        self._file, self._ceiling = file, ceiling
        self._makers = {name: node for node in file.model.graph.node for name in node.output}
        self._signed = {name for name, array in file.stored.items() if array.dtype.kind == "f" and (array < 0).any()}
        self._signed |= {value.name for value in file.model.graph.input}
        self._done: dict[tuple[str, ...], str | None] = {}

    def add(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        keeps = node.op_type in _KEEPING_SIGNS and self._signed.isdisjoint(node.input)
        if not (keeps or node.op_type in _NEVER_NEGATIVE):
            self._signed.update(node.output)

    def real(self, integers: str, reader: onnx.NodeProto) -> str | None:
        """The float tensor that these integers stand for, under the scale of a DequantizeLinear."""
        maker = self._makers.get(integers)
        if maker and maker.op_type == "DynamicQuantizeLinear":
            return self._dynamic(maker, reader)
        key = (integers, *reader.input[1:])
        if key not in self._done and self.stored.keys() >= set(filter(None, reader.input[1:])):
            self._done[key] = self._static(integers, maker, reader)
        return self._done.get(key)

    def _dynamic(self, maker: onnx.NodeProto, reader: onnx.NodeProto) -> str | None:
        """Each reader has its own rounding, since each can be kept in float alone."""
        if list(reader.input[1:]) != list(maker.output[1:]):
            return None
        name = f"{reader.output[0]}:float"
        parts = [f"{name}:{part}" for part in ("integers", "scale", "zero")]
        nodes = helper.make_node(maker.op_type, maker.input, parts), _dequantising(parts, name)
        self.roundings[name] = Rounding(maker.input[0], None, nodes)
        self.add(helper.make_node("Identity", maker.input, [name]))
        return name

    def _static(self, integers: str, maker: onnx.NodeProto | None, reader: onnx.NodeProto) -> str | None:
        name, per_tensor = f"{integers}:float{len(self.nodes)}", self.stored[reader.input[1]].size == 1
        if integers in self.stored:
            return self._weight(integers, reader, name)
        if maker and maker.op_type == "QuantizeLinear":
            return self._activation(maker, reader, name) if self._same_grid(maker, reader) else None
        if not (maker and maker.op_type in _SELECTING and per_tensor and (moved := self.real(maker.input[0], reader))):
            return None
        outputs = [name if each == integers else f"{name}:{n}" for n, each in enumerate(maker.output)]
        node = helper.make_node(maker.op_type, [moved, *maker.input[1:]], outputs, maker.name)
        node.attribute.extend(maker.attribute)
        self.add(node)
        return name

    def _same_grid(self, first: onnx.NodeProto, second: onnx.NodeProto) -> bool:
        if not self.stored.keys() >= set(filter(None, first.input[1:])):
            return False
        one_scale = self.stored[first.input[1]].size == 1
        grids = zip(self._scale_and_zero(first), self._scale_and_zero(second), strict=True)
        return all(np.array_equal(x.ravel(), y.ravel()) for x, y in grids) and (
            one_scale or _axis(first) == _axis(second)
        )

    def _scale_and_zero(self, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray]:
        scale, zero = self.stored[node.input[1]], [*node.input, ""][2]
        return scale, self.stored[zero] if zero else np.zeros(scale.shape, np.uint8)

    def _grid(self, name: str, dtype: np.dtype, scale: np.ndarray, zero: np.ndarray) -> Grid:
        limits = self._file.ranges.get(name) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        first, second = ((limit - zero.astype(np.float32)) * scale for limit in limits)
        return Grid(np.abs(scale), np.minimum(first, second), np.maximum(first, second))

    def _weight(self, integers: str, reader: onnx.NodeProto, fallback: str) -> str | None:
        stored = self.stored[integers]
        if stored.dtype.kind not in "iu":
            return None
        scale, zero = (_spread(each, stored.shape, reader) for each in self._scale_and_zero(reader))
        name = re.sub(r"_quantized$|(_Q\d)?:integers$", "", integers)
        name = fallback if name in self.stored or name in self._makers else name
        self.stored[name] = np.asarray((stored.astype(np.float32) - zero) * scale, scale.dtype)
        self.roundings[name] = Rounding(name, self._grid(integers, stored.dtype, scale, zero), (), self.stored[name])
        if (self.stored[name] < 0).any():
            self._signed.add(name)
        return name

    def _activation(self, maker: onnx.NodeProto, reader: onnx.NodeProto, name: str) -> str | None:
        source, (scale, zero) = maker.input[0], self._scale_and_zero(maker)
        zero_name = [*maker.input, ""][2]
        if (
            zero.dtype.kind not in "iu"
            or protos.attributes(maker).get("output_dtype")
            or zero_name in self._file.ranges
        ):
            return None
        grid = self._grid(zero_name, zero.dtype, scale.ravel(), zero.ravel()) if scale.size == 1 else None
        from_zero = grid is not None and grid.low.item() == 0
        if grid and from_zero and source in self._signed and source in self._makers:
            source = self._rectified(source, maker.output[0], grid.high.item(), f"{name}:rectified")
        quantising = helper.make_node("QuantizeLinear", [source, *maker.input[1:]], [f"{name}:integers"])
        dequantising = _dequantising([*quantising.output, *reader.input[1:]], name)
        for node in (quantising, dequantising) if scale.size > 1 else ():
            node.attribute.extend(each for each in maker.attribute if each.name in ("axis", "block_size"))
        self.roundings[name] = Rounding(source, grid, (quantising, dequantising))
        self.add(helper.make_node("Identity", [source], [name]))
        if from_zero:
            self._signed.discard(name)
        return name

    def _rectified(self, source: str, integers: str, high: float, name: str) -> str:
        own_name, ceiling = self._makers[source].name, self._ceiling(integers)
        if not ceiling:
            return source
        if ceiling == 6 and (high < 6 or np.isclose(high, 6)):
            limits = {f"{name}:low": 0, f"{name}:high": 6}
            self.stored |= {key: np.array(limit, np.float32) for key, limit in limits.items()}
            self.add(helper.make_node("Clip", [source, *limits], [name], own_name))
        else:
            self.add(helper.make_node("Relu", [source], [name], own_name))
        return name


def _dequantising(operands: list[str], name: str) -> onnx.NodeProto:
    return helper.make_node("DequantizeLinear", operands, [f"{name}:rounded"])


def _axis(node: onnx.NodeProto) -> int:
    return protos.attributes(node).get("axis", 1)


def _spread(values: np.ndarray, shape: tuple[int, ...], reader: onnx.NodeProto) -> np.ndarray:
    """Scales or zero points, so that they broadcast to a tensor of this shape."""
    if values.size == 1:
        return values.reshape(())
    axis = _axis(reader) % len(shape)
    if block := protos.attributes(reader).get("block_size"):
        return values.take(np.arange(shape[axis]) // block, axis)
    return values.reshape([-1 if each == axis else 1 for each in range(len(shape))])
