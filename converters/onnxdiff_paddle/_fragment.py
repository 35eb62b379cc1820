"""Give what paddle2onnx wrote the interface of its call."""

import numpy as np
import onnx
from onnx import helper

from onnxdiff.capture.converter import Example, Traits
from onnxdiff_paddle._program import input_name


def tidy(model: onnx.ModelProto, example: Example) -> onnx.ModelProto | str:
    graph = model.graph
    if len(graph.output) != len(example.results):
        return f"paddle2onnx gives {len(graph.output)} of its {len(example.results)} results"
    del graph.input[:]
    graph.input.extend(_declare(input_name(index), traits) for index, traits in enumerate(example.traits))
    return model


def _declare(name: str, traits: Traits) -> onnx.ValueInfoProto:
    if traits.dtype == "bfloat16":
        return helper.make_tensor_value_info(name, onnx.TensorProto.BFLOAT16, traits.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(traits.dtype)), traits.shape)
