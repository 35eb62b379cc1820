"""The fragments of a capture, joined into one ONNX model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, version_converter

from onnxdiff.core import protos
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.files import replacing
from onnxdiff.core.fragment import OPSET
from onnxdiff.reference.runtime import IR_VERSION

_DOMAIN = "onnxdiff"
_LARGEST_INLINE = 2**31 - 2**27
"""Protobuf's limit, less room for the nodes."""
_SMALLEST_EXTERNAL = 1024
_DOC = (
    "One recorded run, with the shapes and branches that it had. The model's outputs come first, and then those of "
    f"every call. A node of the domain '{_DOMAIN}' stands for a call without a usable ONNX form: it ignores its inputs "
    "and gives the recorded values, from the initializers whose names end in '/recorded'."
)


def save_whole_graph(capture: Capture, path: Path) -> None:
    """Write the model's graph. Weights beyond protobuf's 2 GB go into a file beside it, with `.data` appended."""
    names = _value_names(capture)
    opset = max([OPSET, *(call.fragment.opset for call in capture.calls if call.fragment)])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_DOMAIN, 1)]
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="onnxdiff", doc_string=_DOC, opset_import=opsets)
    graph, functions = model.graph, {}
    arrays: dict[str, np.ndarray] = {}
    graph.name = capture.environment.get("framework", "model")
    for call in capture.calls:
        if (body := _body(capture, call, opset)) is not None:
            graph.node.extend(_spliced(call, body, names))
            arrays |= {f"{_label(call)}/{tensor.name}": protos.to_array(tensor) for tensor in body.initializer}
        elif outputs := [name for name in call.outputs if name in names]:
            recorded = {f"{names[name]}/recorded": capture.tensors[name] for name in outputs}
            inputs = [names[name] for name in call.inputs if name in names]
            function = _stand_in(len(inputs), len(outputs), opsets[0])
            results = [names[name] for name in outputs]
            graph.node.append(
                helper.make_node(function.name, [*inputs, *recorded], results, _label(call), _where(call), _DOMAIN)
            )
            functions[function.name] = function
            arrays |= recorded
    model.functions.extend(functions.values())

    made = [name for call in capture.calls for name in call.outputs]
    read = [*capture.outputs.values(), *(name for call in capture.calls for name in call.inputs)]
    given = {*made, *capture.inputs.values()}
    arrays |= {names[name]: capture.tensors[name] for name in read if name in names and name not in given}
    for declared, values in (
        (graph.input, capture.inputs.values()),
        (graph.output, [*capture.outputs.values(), *made]),
    ):
        for value in (capture.values[name] for name in dict.fromkeys(values) if name in names):
            declared.append(helper.make_value_info(names[value.name], protos.tensor_type(value.shape, value.dtype)))
    with replacing(path) as draft:
        _add_initializers(graph, arrays, Path(f"{path.resolve()}.data"))
        draft.write_bytes(model.SerializeToString())


def _label(call: Call) -> str:
    name = f"{call.place.op.rpartition('.')[2]}_{call.index}"
    return f"{call.place.module}/{name}" if call.place.module else name


def _where(call: Call) -> str:
    return call.place.op + (f" at {call.place.file}:{call.place.line}" if call.place.file else "")


def _value_names(capture: Capture) -> dict[str, str]:
    """Readable and distinct names. Complex values get none: ONNX Runtime has no such type."""
    wishes = {name: name for name in capture.values}
    for call in capture.calls:
        wishes |= {name: f"{_label(call)}:{position}" for position, name in enumerate(call.outputs)}
    for kind, paths in (("output", capture.outputs), ("input", capture.inputs)):
        wishes |= {name: f"{kind}.{path}" if path else kind for path, name in reversed(list(paths.items()))}
    taken: dict[str, str] = {}
    for name, wish in wishes.items():
        while wish in taken:
            wish += "_"
        taken[wish] = name
    return {name: wish for wish, name in taken.items() if not capture.values[name].dtype.startswith("complex")}


def _body(capture: Capture, call: Call, opset: int) -> onnx.GraphProto | None:
    """The call's graph in this opset, unless it would not fit between its neighbours."""
    if call.fragment is None or any(entry.domain for entry in call.fragment.model.opset_import):
        return None
    model = call.fragment.model
    values = [capture.values[name] for name in (*call.inputs, *call.outputs)]
    types = [protos.tensor_type(value.shape, value.dtype) for value in values]
    if types != [value.type for value in (*model.graph.input, *model.graph.output)]:
        return None
    if any(value.dtype.startswith("complex") for value in values):
        return None
    try:
        return (model if call.fragment.opset == opset else version_converter.convert_version(model, opset)).graph
    except (RuntimeError, version_converter.ConvertError):
        return None


def _spliced(call: Call, body: onnx.GraphProto, names: Mapping[str, str]) -> Sequence[onnx.NodeProto]:
    ends = zip((*body.input, *body.output), (*call.inputs, *call.outputs), strict=True)
    outer = {value.name: names[name] for value, name in ends}
    nodes = [protos.renamed(node, lambda name: outer.get(name, f"{_label(call)}/{name}")) for node in body.node]
    for position, node in enumerate(nodes):
        node.name = _label(call) if len(nodes) == 1 else f"{_label(call)}/{node.op_type}_{position}"
        node.doc_string = _where(call)
    return nodes


def _stand_in(inputs: int, outputs: int, opset: onnx.OperatorSetIdProto) -> onnx.FunctionProto:
    ignored = [f"ignored{index}" for index in range(inputs)]
    recorded, results = ([f"{stem}{index}" for index in range(outputs)] for stem in ("recorded", "result"))
    nodes = [helper.make_node("Identity", [source], [result]) for source, result in zip(recorded, results, strict=True)]
    return helper.make_function(_DOMAIN, f"Opaque{inputs}To{outputs}", ignored + recorded, results, nodes, [opset])


def _add_initializers(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray], beside: Path) -> None:
    if sum(array.nbytes for array in arrays.values()) <= _LARGEST_INLINE:
        graph.initializer.extend(protos.to_tensor(array, name) for name, array in arrays.items())
        return
    with replacing(beside) as draft, draft.open("wb") as file:
        for name, array in arrays.items():
            if array.nbytes < _SMALLEST_EXTERNAL:
                graph.initializer.append(protos.to_tensor(array, name))
                continue
            tensor = graph.initializer.add(name=name, dims=array.shape, data_type=protos.element_type(array.dtype))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", beside.name), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            array.tofile(file)
