import numpy as np
import onnx.parser
import pytest

from onnxdiff.core.protos import tensor_type
from onnxdiff.reference.normalise import normalise


@pytest.fixture
def draw():
    random = np.random.default_rng(0)
    return lambda *shape, scale=1.0: (scale * random.standard_normal(shape)).astype(np.float32)


@pytest.fixture(scope="session")
def build():
    """A fragment from ONNX text that reads `a`, `b`, ... and writes `y`."""

    def build(body, inputs, outputs="y", opset=18):
        sources = ", ".join("abcdefg"[: len(inputs)])
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}]> g ({sources}) => ({outputs}) {{ {body} }}'
        )
        for value, array in zip(model.graph.input, inputs, strict=True):
            value.type.CopyFrom(tensor_type(array.shape, array.dtype))
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        results = [
            ([dim.dim_value for dim in kind.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name)
            for kind in (value.type.tensor_type for value in inferred)
        ]
        return normalise(model, [(array.shape, array.dtype.name) for array in inputs], results)

    return build
