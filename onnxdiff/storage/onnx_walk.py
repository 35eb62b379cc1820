"""Run an ONNX graph node by node, and record the nodes as calls.

A node that reads only constants and shapes is no call: its result is a constant. Small constants go into the fragments
that read them. A node that makes a sequence joins the nodes that read it.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.core.capture import Arguments, Call, Value
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference.folding import RANDOM
from onnxdiff.storage import onnx_names, untrusted
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.onnx_file import STAND_IN_DOMAIN, OnnxFile, needed_for
from onnxdiff.storage.onnx_step import NodeStep

_LARGEST_FOLDED = 16384
_SEQUENCE_MAKERS = ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SequenceErase")


class NodeFails(Refused):
    def __init__(self, node: onnx.NodeProto, error: Exception) -> None:
        super().__init__(f"its {node.op_type} node {node.name or node.output[0]} fails: {error}")
        self.node = node


class Step(Protocol):
    def run(self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None) -> tuple[np.ndarray, ...]:
        """Run a call again."""


class Walk:
    def __init__(self, file: OnnxFile, path: Path, store: TensorWriter, device: str = "cpu") -> None:
        self.values: dict[str, Value] = {}
        self.calls: list[Call] = []
        self.steps: list[Step | None] = []
        self.tensors = store.tensors
        self._model, self._path, self._store, self._device = file.model, path, store, device
        self._opsets = {"" if e.domain == "ai.onnx" else e.domain: e.version for e in file.model.opset_import}
        self._constants: dict[str, np.ndarray] = {}
        self._aliases: dict[str, str] = {}
        self._sequences: dict[str, tuple[onnx.NodeProto, ...]] = {}
        parameters = onnx_names.parameter_names(file)
        for name, array in file.stored.items():
            if name in parameters:
                self.add(name, array, "parameter")
            else:
                self._constants[name] = array

    def add(self, name: str, array: np.ndarray, kind: Literal["input", "parameter", "constant", "result"]) -> str:
        if name in self.values:
            raise Refused(f"it gives the value {name} twice")
        self._store.add(name, array)
        self.values[name] = Value(name, array.shape, array.dtype.name, kind)
        return name

    def add_opaque(
        self, place: Place, operands: Sequence[str], results: Mapping[str, np.ndarray], step: Step | None
    ) -> None:
        """A call that has no ONNX form."""
        inputs = tuple(map(self._as_value, operands))
        outputs = tuple(self.add(name, array, "result") for name, array in results.items())
        reason = "the script computes it outside the file" if step else "the file holds only its recorded results"
        self.calls.append(Call(len(self.calls), place, {}, inputs, ("input",) * len(inputs), outputs, None, reason))
        self.steps.append(step)

    def run(self, outputs: Sequence[str]) -> list[str]:
        """Run the nodes that these outputs need, and give the outputs' value names."""
        live = needed_for(outputs, self._model.graph.node)
        needed = {*outputs, *(name for node in live for name in protos.names_read(node))}
        for node in live:
            try:
                self._node(node, tuple(name for name in node.output if name in needed))
            except NotEvaluable as error:
                raise NodeFails(node, error) from None
        return [self._as_value(self._aliases.get(name, name)) for name in outputs]

    def _node(self, original: onnx.NodeProto, results: tuple[str, ...]) -> None:
        node = protos.renamed(original, lambda name: self._aliases.get(name, name))
        if node.op_type == "Identity" and not node.domain:
            self._aliases[node.output[0]] = node.input[0]
            return
        earlier = {id(each): each for name in protos.names_read(node) for each in self._sequences.get(name, ())}
        nodes = (*earlier.values(), node)
        if node.op_type in _SEQUENCE_MAKERS:
            self._sequences[node.output[0]] = nodes
            return
        place = onnx_names.place_of(original, self._model.producer_name, self._path)
        if node.domain == STAND_IN_DOMAIN:
            self._stand_in(node, place)
            return
        read = list(dict.fromkeys(self._known(nodes)))
        folded = {name: self._constants[name] for name in read if self._is_folded(name)}
        operands = tuple(name for name in read if name not in folded)
        step = NodeStep(nodes, operands, folded, results, self._opsets, self._device)
        inputs = [self._constants[name] if name in self._constants else self.tensors[name] for name in step.operands]
        untrusted.check_result_sizes(step.model(inputs))
        arrays = step.run(inputs)
        training = node.op_type == "Dropout" and len(node.input) > 2 and np.any(folded.get(node.input[2], True))
        random = bool(node.op_type in RANDOM or training)
        if node.op_type in ("Shape", "Size") or (self._constants.keys() >= set(read) and not random):
            self._constants.update(zip(results, arrays, strict=True))
            return
        try:
            fragment, reason = (None, "it draws random numbers") if random else (step.fragment(inputs, arrays), None)
        except NotEvaluable as error:
            fragment, reason = None, str(error)
        roles = onnx_names.roles_of(node, self._opsets)
        call = Call(
            index=len(self.calls),
            place=place,
            arguments=onnx_names.arguments_of(node, self._opsets),
            inputs=tuple(map(self._as_value, step.operands)),
            roles=tuple(roles.get(name, "input") for name in step.operands),
            outputs=tuple(self.add(name, array, "result") for name, array in zip(results, arrays, strict=True)),
            fragment=fragment,
            opaque_reason=reason,
            random=random,
        )
        self.calls.append(call)
        self.steps.append(None if random else step)

    def _stand_in(self, node: onnx.NodeProto, place: Place) -> None:
        """A call that had no ONNX form when onnxdiff saved the graph. Its last inputs are its recorded results."""
        operands, recorded = node.input[: -len(node.output)], node.input[-len(node.output) :]
        results = {name: self._constants[x] for name, x in zip(node.output, recorded, strict=True)}
        self.add_opaque(place, operands, results, None)

    def _known(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
        """What the nodes read from the graph around them. ONNX Runtime objects to any other name that is undefined."""
        names = (name for node in nodes for name in protos.names_read(node))
        return (name for name in names if name in self.values or name in self._constants)

    def _is_folded(self, name: str) -> bool:
        return name in self._constants and self._constants[name].size <= _LARGEST_FOLDED

    def _as_value(self, name: str) -> str:
        if name not in self.values and name not in self._constants:
            raise Refused(f"nothing in it gives {name} as a tensor")
        return name if name in self.values else self.add(name, self._constants[name], "constant")
