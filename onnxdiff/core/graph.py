"""A capture as a graph of the calls that lead to the compared outputs."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

import networkx as nx

from onnxdiff.core.arrays import holds_sines, is_float
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.operations import label

T = TypeVar("T")
Edge = tuple[int | None, str]
"""A value where one call reads it, or with None where it is a result of the whole."""
_LEARNED = re.compile(r"(weight|bias|mean|var|variance)$")  # in a frozen model too
_FROM_ARRAYS = {"numpy", "totensor", "tensor", "astensor", "fromnumpy", "asarray"}
_SELECTING = {"maskedselect", "nonzero", "argwhere"}
_WRITING_BACK = {
    "setitem",
    "indexput",
    "indexadd",
    "indexcopy",
    "maskedscatter",
    "scatter",
    "scatteradd",
    "scatterndadd",
}


class Graph:
    def __init__(self, capture: Capture, outputs: Iterable[str]) -> None:
        self.capture = capture
        self.outputs = tuple(outputs)
        self.producer = {value: call for call in capture.calls for value in call.outputs}
        self.flow = nx.DiGraph()
        """Leads from each value, by name, to the calls that read it, by index, and from each call to its results."""
        self.flow.add_nodes_from(capture.values)
        for call in capture.calls:
            self.flow.add_edges_from((value, call.index) for value in call.inputs)
            self.flow.add_edges_from((call.index, value) for value in call.outputs)
        self.calls = tuple(self.behind(self.outputs))
        self.consumers: dict[str, list[Call]] = defaultdict(list)
        for call in self.calls:
            for value in dict.fromkeys(call.inputs):
                self.consumers[value].append(call)
        parameters = {name for name, value in capture.values.items() if value.kind == "parameter"}
        self.parameter_views = made_of(self.calls, parameters, passes_on)
        """Parameters, and what is made of parameters alone by moving or casting elements."""

    @cached_property
    def tables(self) -> set[str]:
        """The values that no learned weight, float input or random draw went into: positions, masks and the like."""
        found = {
            name
            for name, value in self.capture.values.items()
            if value.kind == "constant"
            or (value.kind == "input" and not is_float(value.dtype))
            or (value.kind == "parameter" and not value.requires_grad and not _LEARNED.search(name))
        }
        values, looking_up = self.capture.values, (call for call in self.calls if label(call.place.op) == "embedding")
        frozen = {x for call in looking_up for x in call.inputs if values[x].kind == "parameter"}
        found |= {x for x in frozen if not values[x].requires_grad and holds_sines(self.capture.tensors[x])}
        return made_of(self.calls, found, lambda call: not call.random)

    @cached_property
    def fixed(self) -> set[str]:
        """The values that no input went into, such as a weight that is scaled or masked before its use."""
        found = {name for name, value in self.capture.values.items() if value.kind in ("constant", "parameter")}
        return made_of(self.calls, found, lambda _: True)

    @cached_property
    def sized_by_data(self) -> set[str]:
        """The values whose size follows the data, from a selection by a condition until they are written back."""
        found: set[str] = set()
        for call in self.calls:
            name, values = label(call.place.op), self.capture.values
            by_mask = name == "getitem" and any(values[x].dtype == "bool" for x in call.inputs[1:])
            selects = by_mask or name in _SELECTING or (name == "where" and len(call.inputs) == 1)
            followed = call.inputs[:1] if name in _WRITING_BACK else call.inputs
            if (selects and not self.tables.issuperset(call.inputs[-1:])) or not found.isdisjoint(followed):
                found.update(x for x in call.outputs if values[x].shape)
        return found

    def behind(self, values: Iterable[str]) -> list[Call]:
        """The calls that lead to these values, in the order they ran."""
        return self._calls_among(reachable(self.flow.reverse(copy=False), values))

    def after(self, values: Iterable[str]) -> list[Call]:
        """The calls that depend on these values and lead to an output, in the order they ran."""
        return self._calls_among(reachable(self.flow, values) & {call.index for call in self.calls})

    def between(self, ends: Iterable[Edge], is_cut: Callable[[Edge], bool]) -> tuple[list[Call], list[Edge]]:
        """The calls on the way back from these edges up to those that are cut, and the cut edges that were met."""
        calls: set[int] = set()
        cuts, waiting = [], list(ends)
        while waiting:
            if is_cut(edge := waiting.pop()):
                cuts.append(edge)
                continue
            if (call := self.producer.get(edge[1])) and call.index not in calls:
                calls.add(call.index)
                waiting += [(call.index, value) for value in dict.fromkeys(call.inputs)]
        return self._calls_among(calls), cuts

    def _calls_among(self, nodes: Iterable[object]) -> list[Call]:
        return [self.capture.calls[index] for index in sorted(node for node in nodes if isinstance(node, int))]

    def size(self, value: str) -> int:
        return self.capture.values[value].size

    def shape(self, value: str) -> tuple[int, ...]:
        return self.capture.values[value].shape

    def used_outputs(self, call: Call) -> list[str]:
        return [value for value in call.outputs if self.consumers[value] or value in self.outputs]

    def data_inputs(self, call: Call) -> list[str]:
        return [value for value in call.inputs if value not in self.parameter_views]

    def rearranges(self, call: Call) -> bool:
        """Whether the call gives back the elements of its one input, each once."""
        return (
            moves(call)
            and len(call.inputs) == len(call.outputs) == 1
            and self.size(call.inputs[0]) == self.size(call.outputs[0])
        )

    def computes(self, call: Call) -> bool:
        """Whether the call does more than pass on the elements of one tensor. A concatenation does."""
        if self.parameter_views.issuperset(call.outputs):
            return False
        return not moves(call) or len(set(call.inputs)) > 1

    def next_computing(self, call: Call) -> Iterator[Call]:
        """The calls that compute with this call's results, looking through those that only move them."""
        waiting = list(call.outputs)
        while waiting:
            for consumer in self.consumers[waiting.pop()]:
                if self.computes(consumer):
                    yield consumer
                else:
                    waiting.extend(consumer.outputs)


def reachable(flow: nx.DiGraph, starts: Iterable[T]) -> set[T]:
    """These nodes, and all that they lead to."""
    return {node for layer in nx.bfs_layers(flow, list(starts)) for node in layer}


def moves(call: Call) -> bool:
    return call.fragment is not None and call.fragment.moves_only


def casts(call: Call) -> bool:
    return call.fragment is not None and set(call.fragment.op_types) == {"Cast"}


def passes_on(call: Call) -> bool:
    return bool(call.inputs) and (moves(call) or casts(call))


def imports_data(call: Call) -> bool:
    """Whether it makes a tensor of a list or an array. Code outside the framework is named after such a call too."""
    return label(call.place.op) in _FROM_ARRAYS


def writes_in_place(call: Call) -> bool:
    name = call.place.op.rpartition(".")[2]
    augmented = name.startswith("__i") and label(name) != name.strip("_")
    return augmented or (name.endswith("_") and not name.endswith("__")) or call.arguments.get("inplace") is True


def alike(a: Call, b: Call) -> bool:
    """Whether two calls are the same operation, by name or by their ONNX nodes. Their arguments may differ."""
    if label(a.place.op) == label(b.place.op):
        return True
    return a.fragment is not None and b.fragment is not None and a.fragment.op_types == b.fragment.op_types != ()


def made_of(calls: Iterable[Call], values: Iterable[str], through: Callable[[Call], bool]) -> set[str]:
    """These values, and all that the calls which `through` accepts make of them alone."""
    found = set(values)
    for call in calls:
        if found.issuperset(call.inputs) and through(call):
            found.update(call.outputs)
    return found


def calls_behind(capture: Capture, values: Iterable[str], known: Container[str] = ()) -> list[Call]:
    """The calls that lead to these values from the `known` ones, in order."""
    needed, found = {value for value in values if value not in known}, []
    for call in reversed(capture.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(value for value in call.inputs if value not in known)
            found.append(call)
    return found[::-1]
