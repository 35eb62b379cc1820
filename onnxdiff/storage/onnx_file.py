"""Read an `.onnx` file, and no other file but external data inside its folder."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import networkx as nx
import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference.runtime import IR_VERSION
from onnxdiff.storage import limits, untrusted
from onnxdiff.storage.limits import Refused

STAND_IN_DOMAIN = "onnxdiff"


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    """With its functions inlined, its nodes in an order that can run, and without what `stored` has."""
    stored: dict[str, np.ndarray]
    """Initializers, and the tensors of `Constant` nodes."""
    ranges: Mapping[str, tuple[int, int]]
    """Of the stored integers that have fewer bits than their dtype."""

    def with_nodes(self, nodes: Sequence[onnx.NodeProto], stored: dict[str, np.ndarray]) -> "OnnxFile":
        """Another graph between the same inputs and outputs. What the outputs do not need is left out."""
        model, outputs = onnx.ModelProto(), [value.name for value in self.model.graph.output]
        model.CopyFrom(self.model)
        del model.graph.node[:], model.graph.input[:]
        model.graph.input.extend(value for value in self.model.graph.input if value.name not in self.stored)
        model.graph.node.extend(needed_for(outputs, _in_order(nodes)))
        read = {*outputs, *(name for node in model.graph.node for name in protos.names_read(node))}
        return replace(self, model=model, stored={name: array for name, array in stored.items() if name in read})

    def runnable(
        self, nodes: Sequence[onnx.NodeProto], feed: Mapping[str, np.ndarray], outputs: Iterable[str]
    ) -> onnx.ModelProto:
        """A model of these nodes that takes `feed`, and holds the other stored tensors that it reads."""
        results = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)]
        read = {*(value.name for value in results), *(name for node in nodes for name in protos.names_read(node))}
        inputs = [helper.make_value_info(name, protos.tensor_type(x.shape, x.dtype)) for name, x in feed.items()]
        held = [protos.to_tensor(x, name) for name, x in self.stored.items() if name in read and name not in feed]
        graph = helper.make_graph(nodes, "part", inputs, results, held)
        for node in graph.node:
            node.ClearField("name")  # ONNX Runtime refuses two nodes of one name.
        return helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=IR_VERSION)


def needed_for(outputs: Collection[str], nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Those of these ordered nodes that lead to the outputs."""
    needed, found = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(protos.names_read(node))
            found.append(node)
    return found[::-1]


def read_onnx(path: Path) -> OnnxFile:
    with _refusing(path):
        return _split(_inlined(_parsed(path)), path)


def data_files(path: Path) -> set[Path]:
    """The files that it names for its external data. None for a file that cannot be read."""
    with suppress(OnnxdiffError), _refusing(path):
        entries = (entry for tensor in untrusted.external_tensors(_parsed(path)) for entry in tensor.external_data)
        return {path.parent / entry.value for entry in entries if entry.key == "location"}
    return set()


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (Refused, OSError, TypeError, LookupError, *untrusted.ONNX_ERRORS) as error:
        cause = f"it is malformed ({error!r})" if isinstance(error, TypeError | LookupError) else error
        raise OnnxdiffError(f"Cannot read {path}: {cause}. Check the file, or export the model again.") from None


def _parsed(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise Refused("there is no such file")
    limits.within(path.stat().st_size, limits.ONNX_FILE_BYTES, "bytes")
    return untrusted.parsed(path.read_bytes())


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The stand-ins of a graph that onnxdiff saved stay whole: they only repeat recorded values."""
    for index in reversed(range(len(model.functions))):
        if model.functions[index].domain == STAND_IN_DOMAIN:
            del model.functions[index]
    return protos.inlined(model)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """ONNX asks for sorted nodes. ONNX Runtime does not, and its float16 converter puts its casts last."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    flow = nx.DiGraph()
    flow.add_nodes_from(range(len(nodes)))
    for index, node in enumerate(nodes):
        own = {name for graph in protos.subgraphs(node) for name in _names_made(graph)}
        flow.add_edges_from((makers[name], index) for name in set(protos.names_read(node)) - own if name in makers)
    if not nx.is_directed_acyclic_graph(flow):
        raise Refused("its nodes run in a circle")
    return [nodes[index] for index in nx.lexicographical_topological_sort(flow)]


def _names_made(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer))
    for node in graph.node:
        yield from node.output
        for inner in protos.subgraphs(node):
            yield from _names_made(inner)


def _split(model: onnx.ModelProto, path: Path) -> OnnxFile:
    graph = model.graph
    if graph.sparse_initializer:
        raise Refused("it has sparse initializers")
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
        else:
            nodes.append(node)
    stored = {name: _array(tensor, path) for name, tensor in tensors.items()}
    ranges = {name: protos.FOUR_BITS[x.data_type] for name, x in tensors.items() if x.data_type in protos.FOUR_BITS}
    ordered = onnx.GraphProto(node=_in_order(nodes))
    del graph.initializer[:], graph.node[:]
    graph.node.extend(ordered.node)
    for tensor in untrusted.external_tensors(model):
        tensor.CopyFrom(protos.to_tensor(_array(tensor, path), tensor.name))
    if texts := [name for name, array in stored.items() if array.dtype.kind in "OSU"]:
        raise Refused(f"its tensor {texts[0]} holds text, and only numbers can be compared")
    return OnnxFile(model, stored, ranges)


def _array(tensor: onnx.TensorProto, model: Path) -> np.ndarray:
    if not tensor.external_data and tensor.data_location == tensor.DEFAULT:
        return protos.to_array(tensor)
    where = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = where.get("location", ""), int(where.get("offset", 0))
    folder = model.parent.resolve()
    path = (folder / location).resolve()
    # In Hugging Face's cache, the model and its data are both links into one other folder.
    linked = Path(os.path.normpath(folder / location)).is_relative_to(folder) and path.parent == model.resolve().parent
    if not (path.is_relative_to(folder) or linked):
        raise Refused(f"the data of {tensor.name} is in {location}, and nothing outside the model's folder is read")
    if not path.is_file():
        raise Refused(f"its data file {location} is missing")
    packed, shape = tensor.data_type in protos.FOUR_BITS, tuple(tensor.dims)
    dtype = np.dtype(np.uint8) if packed else protos.numpy_type(tensor.data_type)
    size = (prod(shape) + 1) // 2 if packed else prod(shape) * dtype.itemsize
    if dtype.hasobject or not 0 <= offset <= path.stat().st_size - size:
        raise Refused(f"its data file {location} does not hold all of {tensor.name}")
    if not prod(shape):
        return np.zeros(shape, dtype)
    # Each map holds a file descriptor, and a model can have thousands of tensors.
    data = np.fromfile(path, np.uint8, size, offset=offset)
    if packed:
        return protos.to_array(onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes()))
    return data.view(dtype).reshape(shape)
