"""Undo an exporter's merging of equal weights."""

import onnx

from onnxdiff.core.arrays import is_constant
from onnxdiff.storage.onnx_file import OnnxFile
from onnxdiff.storage.onnx_names import parameter_names


def unshared(file: OnnxFile) -> OnnxFile:
    """Each reader gets its own copy of a weight of one repeated value, such as a gain of ones.

    Exporters store equal tensors once. Other values are equal only where the model itself ties two layers.
    """
    stored, nodes, read = dict(file.stored), [], set[str]()
    plain = {name for name in parameter_names(file) if is_constant(stored[name])}
    for node in onnx.GraphProto(node=file.model.graph.node).node if plain else ():
        if node.op_type == "Identity" and node.input[0] in plain:
            stored[node.output[0]] = stored[node.input[0]]
            continue
        for position, name in enumerate(node.input):
            if name in plain and name in read:
                node.input[position] = f"{name}:{len(stored)}"
                stored[node.input[position]] = stored[name]
            read.add(name)
        nodes.append(node)
    return file.with_nodes(nodes, stored) if len(stored) > len(file.stored) else file
