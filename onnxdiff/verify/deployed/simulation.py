"""A file's float form in one session, in which each rounding can be switched on and off."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from onnxdiff.core import protos
from onnxdiff.core.arrays import is_float, relative_gap
from onnxdiff.reference.runtime import Session
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.storage.onnx_float_form import MOVING, FloatForm
from onnxdiff.storage.onnx_halves import HALF, wide, widened

Arrays = Mapping[str, np.ndarray]
_LARGEST_HELD = 1024
"""Larger tensors are fed to the session, which copies none of them, and so has no limit of 2 GiB."""


class Simulation:
    def __init__(self, side: OnnxSide, watched: Collection[str] = ()) -> None:
        """`run` can give the outputs, the values around each rounding, and those that are `watched`."""
        own = side.form
        stored = {**side.file.stored, **own.file.stored}
        for name, rounding in own.roundings.items():
            if rounding.weight is not None and name in side.weights and rounding.stands_for(side.weights[name]):
                stored[name] = side.weights[name]
        form = widened(FloatForm(replace(own.file, stored=stored), own.roundings), side.halves)
        self.stored, self.outputs = form.file.stored, list(side.outputs.values())
        self.makers = {name: node for node in form.file.model.graph.node for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in form.file.model.graph.node:
            for name in protos.names_read(node):
                self._readers[name].append(node)
        self.roundings = {
            name: x for name, x in form.roundings.items() if name in self._readers or name in self.outputs
        }
        large = {name: x for name, x in self.stored.items() if name in self._readers and x.size > _LARGEST_HELD}
        self._feed = {name: wide(array) for name, array in side.feed.items()} | large
        nodes = [each for node in form.file.model.graph.node for each in self._switchable(node)]
        self._watched = [*self.outputs, *watched, *sorted(self.makers.keys() & self._around_roundings())]
        model = form.file.runnable(nodes, self._fed(()), self._watched)
        self._session = Session(model.SerializeToString(), side.device)

    def run(self, on: Collection[str], names: Sequence[str] = ()) -> Arrays:
        """The outputs or other named values, with only these roundings."""
        return self._session.run(self._fed(on), names or self.outputs)

    def exact_values(self) -> Arrays:
        """The outputs, and the values around each rounding, with none of them."""
        return {**self.stored, **self._feed, **self.run((), list(dict.fromkeys(self._watched)))}

    def maker(self, name: str) -> onnx.NodeProto | None:
        """The node that computes a value."""
        node = self.makers.get(name)
        return self.maker(node.input[0]) if node and node.op_type == "Identity" else node

    def readers(self, name: str) -> Iterator[onnx.NodeProto]:
        for node in self._readers.get(name, ()):
            yield from self.readers(node.output[0]) if node.op_type == "Identity" else [node]

    def owners(self, name: str) -> list[onnx.NodeProto]:
        """A quantiser leaves this rounding out if it is told to keep all of these nodes in float."""
        rounding, readers, maker = self.roundings[name], list(self.readers(name)), self.maker(name)
        if rounding.grid is HALF:
            return [node for node in (maker, *readers) if node and node.op_type != "Cast"]
        if rounding.weight is not None or rounding.nodes[0].op_type == "DynamicQuantizeLinear":
            return readers
        # A quantiser rounds all that enters and leaves a node. A node that it left alone asks for no rounding.
        first = [maker] if maker and self._enters_rounded(maker) else []
        return [*first, *filter(self._leaves_rounded, readers)] or [*filter(None, [maker]), *readers]

    def is_returned(self, name: str) -> bool:
        """Whether an output holds this value's elements, only moved."""
        movers = (node for node in self._readers.get(name, ()) if node.op_type in MOVING | {"Concat", "Split"})
        return name in self.outputs or any(self.is_returned(x) for node in movers for x in node.output)

    def _enters_rounded(self, node: onnx.NodeProto) -> bool:
        name = node.input[0] if node.input else ""
        while name not in self.roundings and (maker := self.makers.get(name)):
            if maker.op_type != "Identity" and maker.name != node.name:
                return False
            name = maker.input[0]
        return name in self.roundings

    def _leaves_rounded(self, node: onnx.NodeProto) -> bool:
        for reader in self._readers.get(node.output[0], ()):
            if reader.output[0] in self.roundings or (reader.name == node.name and self._leaves_rounded(reader)):
                return True
        return False

    def _around_roundings(self) -> set[str]:
        sources = {rounding.source for rounding in self.roundings.values()}
        joined = (node for node in map(self.maker, sources) if node and node.op_type == "Concat")
        return sources | {name for node in joined for name in node.input}

    def _switchable(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        name = node.output[0]
        if name not in self.roundings:
            return [node]
        rounding = self.roundings[name]
        return [*rounding.nodes, helper.make_node("Where", [f"{name}:on", f"{name}:rounded", rounding.source], [name])]

    def _fed(self, on: Collection[str]) -> Arrays:
        feed = dict(self._feed)
        for name, rounding in self.roundings.items():
            if rounding.weight is None:
                feed[f"{name}:on"] = np.array(name in on)
            else:
                feed[name] = wide(rounding.weight) if name in on else self.stored[name]
        return feed


def output_error(expected: Arrays, found: Arrays) -> float:
    """The worst output's relative RMS gap, and 1 at most. Integers, such as classes, count only where all are such."""
    names = [name for name in found if is_float(expected[name].dtype)] or list(found)
    return max(min(_error(expected[name], found[name]), 1.0) for name in names)


def _error(x: np.ndarray, y: np.ndarray) -> float:
    if x.size != y.size:  # A threshold keeps more or fewer.
        return abs(x.size - y.size) / max(x.size, y.size)
    return relative_gap(x, y) if is_float(x.dtype) else float((x != y).sum() / max(x.size, 1))
