"""The ONNX form of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from onnxdiff.core.protos import Signature, attributes, names_read, numpy_type, renamed, static_shape, to_array
from onnxdiff.errors import NotEvaluable

OPSET = 18

# These take data in every input. The other movers take it in the first, and indices or shapes in the rest.
JOINERS = frozenset({"Concat", "SequenceConstruct"})
MOVERS = JOINERS | {
    "ConcatFromSequence",
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "Reshape",
    "SequenceAt",
    "Slice",
    "SpaceToDepth",
    "Split",
    "SplitToSequence",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}


@dataclass(frozen=True)
class Fragment:
    """A serialised model whose graph inputs and outputs are those of its call, in order and with static shapes."""

    data: bytes

    def __reduce__(self) -> tuple[type["Fragment"], tuple[bytes]]:
        return Fragment, (self.data,)

    @cached_property
    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.data)

    @cached_property
    def op_types(self) -> tuple[str, ...]:
        """The operators in order. An `Identity` only stands where an output is an input, a constant or a repeat."""
        return tuple(node.op_type for node in self.model.graph.node)

    @cached_property
    def opset(self) -> int:
        return next((entry.version for entry in self.model.opset_import if entry.domain == ""), OPSET)

    @cached_property
    def constants(self) -> Mapping[str, np.ndarray]:
        return {tensor.name: to_array(tensor) for tensor in self.model.graph.initializer}

    @cached_property
    def inputs(self) -> tuple[Signature, ...]:
        return tuple(
            (static_shape(value.type) or (), numpy_type(value.type.tensor_type.elem_type).name)
            for value in self.model.graph.input
        )

    @cached_property
    def moves_only(self) -> bool:
        """Whether it only rearranges, selects, repeats or joins its inputs' elements, by constant indices."""
        moved = {value.name for value in self.model.graph.input}
        for node in self.model.graph.node:
            if moved.isdisjoint(names_read(node)):
                continue
            data = len(node.input) if node.op_type in JOINERS else 1
            if node.op_type not in MOVERS or not moved.issuperset(node.input[:data]):
                return False
            if not moved.isdisjoint(node.input[data:]):
                return False
            moved.update(node.output)
        return all(value.name in moved for value in self.model.graph.output)

    @cached_property
    def form(self) -> tuple[bytes, tuple[int, ...]]:
        """What it computes, whichever order its call takes the operands in, and their positions in that form."""
        model = onnx.load_from_string(self.data)
        declared = {value.name: position for position, value in enumerate(model.graph.input)}
        read = [name for node in model.graph.node for name in names_read(node) if name in declared]
        names = {name: f"operand {rank}" for rank, name in enumerate(dict.fromkeys(read))}
        nodes = [renamed(node, lambda name: names.get(name, name)) for node in model.graph.node]
        for node in nodes:
            if node.op_type == "BatchNormalization" and not attributes(node).get("training_mode"):
                for attribute in node.attribute:
                    if attribute.name == "momentum":
                        attribute.f = 0
        inputs = [
            onnx.ValueInfoProto(name=new, type=model.graph.input[declared[old]].type) for old, new in names.items()
        ]
        graph = onnx.GraphProto(
            node=nodes, input=inputs, output=model.graph.output, initializer=model.graph.initializer
        )
        form = onnx.ModelProto(graph=graph, opset_import=model.opset_import).SerializeToString(deterministic=True)
        return form, tuple(declared[name] for name in names)

    def check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Raise `NotEvaluable` unless these are the shapes of its inputs."""
        expected = [shape for shape, _ in self.inputs]
        if list(shapes) != expected:
            raise NotEvaluable(f"the fragment takes inputs of shapes {expected}, not {list(shapes)}")
