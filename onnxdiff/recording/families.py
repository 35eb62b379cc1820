"""Share one export among calls that differ only in size, since each export takes 50 ms."""

from collections.abc import Hashable

import onnx

from onnxdiff.core import protos
from onnxdiff.core.converter import Example
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.operations import label

_SIZE_FREE = {"conv": "Conv", "batchnorm": "BatchNormalization", "relu": "Relu", "add": "Add", "concat": "Concat"}


def family(example: Example) -> Hashable | None:
    """Equal for calls that differ only in sizes that their ONNX node does not state. None for a call that is alone."""
    operation, traits = example.operation, example.traits
    name = label(operation.name)
    if name not in _SIZE_FREE or not traits or len(traits[0].shape) != 4 or any(0 in each.shape for each in traits):
        return None
    # A padding given in words is worked out from the sizes.
    if isinstance(operation.arguments.get("padding"), str):
        return None
    window = [each.shape[2:] for each in traits[1:]] if name == "conv" else []
    types = [(len(each.shape), each.dtype) for each in (*traits, *example.results)]
    return repr((operation.key, example.written, window, types))


def resized(exported: Fragment | str, example: Example) -> onnx.ModelProto | None:
    """A relative's fragment with this call's sizes. None unless it is just the one node that was expected."""
    expected = (_SIZE_FREE[label(example.operation.name)],)
    if isinstance(exported, str) or exported.op_types != expected or exported.constants:
        return None
    model = onnx.load_from_string(exported.data)
    for value, traits in zip(model.graph.input, example.traits, strict=True):
        value.type.CopyFrom(protos.tensor_type(traits.shape, traits.dtype))
    return model
