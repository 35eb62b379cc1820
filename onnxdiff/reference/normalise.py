"""Turn an exporter's model into a fragment, so that equal computations have equal bytes."""

from collections.abc import Sequence
from itertools import count
from math import prod

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.core.fragment import OPSET, Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.folding import Folder
from onnxdiff.reference.runtime import IR_VERSION

Expected = tuple[Sequence[int], str]


def normalise(model: onnx.ModelProto, inputs: Sequence[Expected], outputs: Sequence[Expected]) -> Fragment:
    """The model in canonical form, given the shapes and dtype names of its call's inputs and outputs.

    Functions are inlined, constants folded, and identities and dead nodes dropped. Inputs are named `x0`, `x1`, ...
    and outputs `y0`, `y1`, ... An output that differs from the call's by size-1 axes or by integer width is adapted.
    Any other difference stays, for the audit to find. Raises `NotEvaluable` if the model is unusable.
    """
    try:
        return _normalise(protos.inlined(model), inputs, outputs)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise NotEvaluable(f"the exported model is malformed: {error}") from error


def _normalise(model: onnx.ModelProto, inputs: Sequence[Expected], outputs: Sequence[Expected]) -> Fragment:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    declared = [value for value in graph.input if value.name not in stored]
    if (len(declared), len(graph.output)) != (len(inputs), len(outputs)):
        raise NotEvaluable(
            f"the exported model has {len(declared)} inputs and {len(graph.output)} outputs, "
            f"and the call has {len(inputs)} and {len(outputs)}"
        )
    versions = {"": OPSET} | {"" if e.domain == "ai.onnx" else e.domain: e.version for e in model.opset_import}
    folder = Folder([helper.make_opsetid(*entry) for entry in sorted(versions.items())])
    sources = [_add_input(folder, value, *expected) for value, expected in zip(declared, inputs, strict=True)]
    folder.add_graph(graph)
    results = [
        _adapt_output(folder, value.name, f"<output {index}>", *outputs[index])
        for index, value in enumerate(graph.output)
    ]
    return _assemble(folder, sources, results, outputs)


def _add_input(folder: Folder, value: onnx.ValueInfoProto, shape: Sequence[int], dtype: str) -> str:
    name = f"<input {value.name}>"
    folder.types[name] = protos.tensor_type(shape, dtype)
    declared = protos.static_shape(value.type)
    if declared is not None and declared != tuple(shape):
        if prod(declared) != prod(shape):
            raise NotEvaluable(f"the exported model takes shape {declared} where the call takes {tuple(shape)}")
        _reshape(folder, name, value.name, declared)
    else:
        folder.aliases[value.name] = name
    return name


def _reshape(folder: Folder, source: str, target: str, shape: Sequence[int]) -> None:
    folder.add_constant(f"<shape of {target}>", np.array(shape, np.int64))
    folder.add_node(helper.make_node("Reshape", [source, f"<shape of {target}>"], [target]))


def _adapt_output(folder: Folder, name: str, spare: str, shape: Sequence[int], dtype: str) -> str:
    name = folder.resolve(name)
    found, element, wanted = folder.shape(name), folder.element(name), protos.element_type(dtype)
    if found is None:
        padded = prod(shape) == 1
    else:
        padded = len(found) != len(shape) and [n for n in found if n != 1] == [n for n in shape if n != 1]
    if padded:
        _reshape(folder, name, spare, shape)
        name = folder.resolve(spare)
    if element and element != wanted and {protos.numpy_type(element).kind, np.dtype(dtype).kind} <= {"i", "u"}:
        folder.add_node(helper.make_node("Cast", [name], [f"{spare} cast"], to=wanted))
        name = f"{spare} cast"
    return name


def _live(nodes: Sequence[onnx.NodeProto], results: Sequence[str]) -> list[onnx.NodeProto]:
    needed, kept = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(protos.names_read(node))
    return kept[::-1]


def _assemble(folder: Folder, sources: Sequence[str], results: Sequence[str], outputs: Sequence[Expected]) -> Fragment:
    nodes = _live(folder.nodes, results)
    made = {name for node in nodes for name in node.output}
    known = made | folder.constants.keys() | set(sources) | {""}
    if missing := {*results, *(name for node in nodes for name in node.input)} - known:
        raise NotEvaluable(f"nothing in the exported model gives {min(missing)!r}")

    names = {name: f"x{index}" for index, name in enumerate(sources)}
    for index, name in enumerate(results):
        if name not in made or name in names:
            nodes.append(helper.make_node("Identity", [name], [f"<copy {index}>"]))
            name = f"<copy {index}>"
        names[name] = f"y{index}"
    constants: dict[bytes, onnx.TensorProto] = {}
    numbers = count()

    def rename(name: str) -> str:
        if name not in names and name in folder.constants:
            tensor = protos.to_tensor(folder.constants[name], "")
            key = tensor.SerializeToString()
            tensor.name = f"c{len(constants)}"
            names[name] = constants.setdefault(key, tensor).name
        elif name not in names:
            names[name] = f"t{next(numbers)}"
        return names[name]

    nodes = [protos.renamed(node, rename) for node in nodes]
    graph = helper.make_graph(
        nodes,
        "fragment",
        [helper.make_value_info(names[name], folder.types[name]) for name in sources],
        [
            helper.make_value_info(f"y{index}", _output_type(folder, name, *outputs[index]))
            for index, name in enumerate(results)
        ],
        list(constants.values()),
    )
    domains = {""} | {node.domain for node in nodes}
    opsets = [entry for entry in folder.opsets if entry.domain in domains]
    model = onnx.ModelProto(ir_version=IR_VERSION, graph=graph, opset_import=opsets)
    return Fragment(model.SerializeToString(deterministic=True))


def _output_type(folder: Folder, name: str, shape: Sequence[int], dtype: str) -> onnx.TypeProto:
    found = folder.shape(name)
    element = folder.element(name) or protos.element_type(dtype)
    return helper.make_tensor_type_proto(element, list(shape if found is None else found))
