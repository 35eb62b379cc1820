"""Add float16 to a file's roundings: its nodes compute in float32, and each result is rounded apart."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxdiff.core import protos
from onnxdiff.storage import untrusted
from onnxdiff.storage.onnx_float_form import FloatForm, Grid, Rounding

_LARGEST = np.array(np.finfo(np.float16).max, np.float32)
HALF = Grid(np.array(0.0), -_LARGEST, _LARGEST)
"""Its step varies, and only its range is known."""


def widened(form: FloatForm, halves: Container[str]) -> FloatForm:
    """`halves` names the results that are float16."""
    nodes, roundings = [], dict(form.roundings)
    for node in onnx.GraphProto(node=form.file.model.graph.node).node:
        _widen(node)
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name in halves and node.op_type != "Identity":
                node.output[position] = source = f"{name}:wide"
                nodes.append(helper.make_node("Identity", [source], [name]))
                down = helper.make_node("Cast", [source], [f"{name}:half"], to=TensorProto.FLOAT16)
                up = helper.make_node("Cast", down.output, [f"{name}:rounded"], to=TensorProto.FLOAT)
                roundings[name] = Rounding(source, HALF, (down, up))
    stored = {name: wide(array) for name, array in form.file.stored.items()}
    return FloatForm(replace(form.file.with_nodes(nodes, stored), stored=stored), roundings)


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _widen(node: onnx.NodeProto) -> None:
    for part in untrusted.messages(node):
        if isinstance(part, TensorProto) and part.data_type == TensorProto.FLOAT16:
            part.CopyFrom(protos.to_tensor(wide(protos.to_array(part)), part.name))
        elif isinstance(part, onnx.ValueInfoProto) and part.type.tensor_type.elem_type == TensorProto.FLOAT16:
            part.type.tensor_type.elem_type = TensorProto.FLOAT
        elif isinstance(part, onnx.AttributeProto) and part.name in ("to", "dtype") and part.i == TensorProto.FLOAT16:
            part.i = TensorProto.FLOAT
