"""Describe an ONNX graph's nodes and tensors as calls and parameters."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core.arrays import is_float
from onnxdiff.core.draws import is_mask
from onnxdiff.core.place import Place
from onnxdiff.storage.onnx_file import OnnxFile

# What the frameworks call an operand, where ONNX has another name. This only helps to pair weights.
_ROLES = {"W": "weight", "scale": "weight", "Scale": "weight", "slope": "weight", "input_mean": "mean"}
_ROLES |= {"input_var": "variance", "var": "variance"}
_ROLES_BY_OPERATOR = {("Gemm", "B"): "weight", ("Gemm", "C"): "bias"}
_ROLES_BY_OPERATOR |= {(op, "B"): "bias" for op in ("Conv", "ConvTranspose")}
_TAKE_FLOAT_SETTINGS = ("Resize", "Upsample")
_RECURRENT = ("LSTM", "GRU", "RNN")
"""ONNX packs their weights, and has the gates in an order of its own. So only their results are compared."""
_MADE_UP_NAME = re.compile(r"^val_\d+$|constant|^p2o\.|^auto_", re.IGNORECASE)
_SAVED_CONSTANT = re.compile(r"/(c\d+|recorded)$")


def parameter_names(file: OnnxFile) -> set[str]:
    """The stored tensors that are weights: not shapes, scalars, a resize's scales or an exporter's fills and masks."""
    settings: set[str] = set()
    for node in reversed(file.model.graph.node):
        if node.op_type in _TAKE_FLOAT_SETTINGS:
            settings.update(node.input[1:])
        elif node.op_type != "Shape" and not settings.isdisjoint(filter(None, node.output)):
            settings.update(node.input)
    for node in file.model.graph.node:
        if node.op_type in _RECURRENT:
            settings.update(node.input[1:4])

    def is_weight(name: str, array: np.ndarray) -> bool:
        if array.size < 2 or not (is_float(array.dtype) or array.dtype.name in ("int8", "uint8")):
            return False
        if file.model.producer_name == "onnxdiff":
            return not _SAVED_CONSTANT.search(name)
        return not (_MADE_UP_NAME.search(name) and (np.all(array == array.flat[0]) or is_mask(array)))

    return {name for name, array in file.stored.items() if name not in settings and is_weight(name, array)}


def place_of(node: onnx.NodeProto, producer: str, path: Path) -> Place:
    return Place(_module_of(node, producer), f"onnx.{node.op_type}", str(path), None)


def _module_of(node: onnx.NodeProto, producer: str) -> str:
    """The layer's dotted path where the exporter left it, and otherwise the node's own name."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and (scopes := re.findall(r"'([^']*)'", entry.value)[-2:-1]):
            return scopes[0] or node.name
    if producer == "onnxdiff" and not re.match(r"[^/]*_\d+(/\w+_\d+)?$", node.name):
        return node.name.partition("/")[0]
    path: list[str] = []
    if node.name.startswith("/"):
        for scope in node.name.split("/")[1:-1]:
            # A numbered layer repeats its container's name: /features/features.0/Conv.
            path[-1:] = [scope] if path and scope.startswith(f"{path[-1]}.") else [*path[-1:], scope]
    return ".".join(path) or node.name or next(filter(None, node.output), "")


def roles_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> dict[str, str]:
    """By input name."""
    formal = [operand.name for operand in schema.inputs] if (schema := _schema(node, opsets)) else []
    roles = {}
    for position, name in reversed(list(enumerate(node.input))):
        role = formal[position] if position < len(formal) else f"input.{position}"
        shift = role == "B" and node.op_type.endswith("Normalization")
        roles[name] = "bias" if shift else _ROLES_BY_OPERATOR.get((node.op_type, role), _ROLES.get(role, role))
    return roles


def arguments_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> dict[str, Any]:
    """The attributes under ONNX's names, with defaults filled in."""
    declared = schema.attributes if (schema := _schema(node, opsets)) else {}
    given = {name: each.default_value for name, each in declared.items() if each.default_value.type}
    given |= {attribute.name: attribute for attribute in node.attribute}
    return {name: _plain(helper.get_attribute_value(attribute)) for name, attribute in given.items()}


def _schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    with suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(str(np.float32(value)))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int) else type(value).__name__.removesuffix("Proto").lower()
