"""One node of an ONNX graph, as a model of its own that ONNX Runtime can run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, version_converter

from onnxdiff.core import protos
from onnxdiff.core.capture import Arguments
from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.normalise import normalise
from onnxdiff.reference.runtime import IR_VERSION, run_fragment

_OLDEST_OPSET_KEPT = 13
"""The float64 reference knows the operators as they are defined from here on."""


@dataclass(frozen=True)
class NodeStep:
    nodes: tuple[onnx.NodeProto, ...]
    """The node, after those that make the sequences that it reads."""
    operands: tuple[str, ...]
    constants: Mapping[str, np.ndarray]
    results: tuple[str, ...]
    opsets: Mapping[str, int]
    device: str = "cpu"

    def model(self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None) -> onnx.ModelProto:
        """Values get numbers for names, so that equal nodes share one ONNX Runtime session."""
        numbers: dict[str, str] = {}

        def rename(name: str) -> str:
            return numbers.setdefault(name, f"v{len(numbers)}")

        nodes = [protos.renamed(node, rename) for node in self.nodes]
        if overrides:
            kept = [attribute for attribute in nodes[-1].attribute if attribute.name not in overrides]
            del nodes[-1].attribute[:]
            nodes[-1].attribute.extend([*kept, *(helper.make_attribute(*each) for each in overrides.items())])
        operands = zip(map(rename, self.operands), inputs, strict=True)
        graph = helper.make_graph(
            nodes,
            "node",
            [helper.make_value_info(name, protos.tensor_type(array.shape, array.dtype)) for name, array in operands],
            [onnx.ValueInfoProto(name=rename(name)) for name in self.results],
            [protos.to_tensor(array, rename(name)) for name, array in self.constants.items()],
        )
        opsets = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def run(self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None) -> tuple[np.ndarray, ...]:
        try:
            model = self.model(inputs, overrides)
        except (TypeError, ValueError) as error:
            raise NotEvaluable(f"{self.nodes[-1].op_type} takes no such attribute: {error}") from error
        return run_fragment(Fragment(model.SerializeToString()), inputs, self.device, capped=False)

    def fragment(self, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> Fragment:
        model = self.model(inputs)
        for value, array in zip(model.graph.output, results, strict=True):
            value.type.CopyFrom(protos.tensor_type(array.shape, array.dtype))
        if self.opsets.get("", OPSET) < _OLDEST_OPSET_KEPT:
            with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
                model = version_converter.convert_version(model, OPSET)
        operands, outputs = ([(array.shape, array.dtype.name) for array in arrays] for arrays in (inputs, results))
        return normalise(model, operands, outputs)
