"""Cut independent parts out of one ONNX model."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper


class Splitter:
    """Indexes the model once, so that each part costs only its own size."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes = list(model.graph.node)
        self._producers = {name: index for index, node in enumerate(self._nodes) for name in node.output if name}
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def part(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """What computes these outputs. Every one of the inputs stays, used or not."""
        pending = [output.name for output in outputs]
        needed: set[str] = set()
        while pending:
            name = pending.pop()
            if name not in needed:
                needed.add(name)
                if name in self._producers:
                    pending.extend(_names_read(self._nodes[self._producers[name]]))
        nodes = [
            self._nodes[index] for index in sorted({self._producers[name] for name in needed & self._producers.keys()})
        ]
        # An output may be an input, or stand twice, so each gets a name of its own.
        results = [helper.make_value_info(f"result.{index}", output.type) for index, output in enumerate(outputs)]
        nodes += [
            helper.make_node("Identity", [old.name], [new.name]) for old, new in zip(outputs, results, strict=True)
        ]
        initializers = [self._initializers[name] for name in sorted(needed & self._initializers.keys())]
        return helper.make_model(
            helper.make_graph(nodes, "call", inputs, results, initializers),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
            functions=self._model.functions,
        )


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)
