"""An order of a graph's calls that follows from its structure, not from the order that they ran in.

Walk back from the outputs, taking each call's operands in turn, and list a call after its operands. The operands of a
sum or a product have no order of their own, so they are sorted by what lies behind them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import COMMUTATIVE, label
from onnxdiff.match.packing import Packing
from onnxdiff.match.uses import Use

Section = tuple[int, ...] | None


@dataclass(frozen=True, order=True)
class _History:
    depth: int = 0
    """The most matrices on a path from an input."""
    sizes: tuple[int, ...] = ()
    """Of the last few of them."""
    steps: int = 0
    """Calls since the last parameter."""
    source: int = 0
    dilation: int = 1


def structural_order(graph: Graph, uses: Mapping[int, list[Use]], packing: Packing) -> list[tuple[Call, Section]]:
    """A call that works on packed features stands once for each section of them."""
    histories = _histories(graph, uses)
    tree = nx.DiGraph()
    tree.add_node("outputs")
    waiting: list[tuple[object, list[str], Section]] = [("outputs", list(graph.outputs), None)]
    while waiting:
        node, operands, section = waiting.pop()
        for value in operands:
            if call := graph.producer.get(value):
                inner = packing.sections.get(value, section) if call.index in packing.features else None
                if (call.index, inner) not in tree:
                    waiting.append(((call.index, inner), _operands(graph, call, uses, histories), inner))
                tree.add_edge(node, (call.index, inner))
    *nodes, _ = nx.dfs_postorder_nodes(tree, "outputs")
    return [(graph.capture.calls[index], section) for index, section in nodes]


def ordered_uses(order: list[tuple[Call, Section]], uses: Mapping[int, list[Use]], packing: Packing) -> list[Use]:
    return [
        replace(use, piece=use.piece.rows(np.array(section)))
        if section and use.piece.shape[:1] == (packing.features[call.index],)
        else use
        for call, section in order
        for use in uses.get(call.index, ())
    ]


def _operands(graph: Graph, call: Call, uses: Mapping[int, list[Use]], histories: Mapping[str, _History]) -> list[str]:
    operation = label(call.place.op)
    if operation not in COMMUTATIVE:
        return list(call.inputs)
    # (a + b) + c and a + (c + b) are one sum of three terms. The partial sums follow their terms.
    terms: list[str] = []
    partial: list[str] = []
    waiting = list(reversed(call.inputs))
    while waiting and len(partial) < 16:
        value = waiting.pop()
        inner = graph.producer.get(value)
        if inner and label(inner.place.op) == operation and inner.index not in uses:
            partial.append(value)
            waiting.extend(reversed(inner.inputs))
        else:
            terms.append(value)
    ranked = sorted(terms, key=lambda value: histories.get(value, _History()), reverse=True)
    return [*waiting, *ranked, *reversed(partial)]


def _histories(graph: Graph, uses: Mapping[int, list[Use]]) -> dict[str, _History]:
    inputs = sorted(graph.capture.inputs.items())
    histories = {value: _History(source=-rank) for rank, (_, value) in enumerate(inputs)}
    for call in graph.calls:
        history = max(
            (histories[value] for value in call.inputs if value in histories), default=_History(source=-len(inputs))
        )
        if call.index in uses:
            history = replace(history, steps=0)
        elif graph.computes(call):
            history = replace(history, steps=history.steps + 1)
        for use in uses.get(call.index, ()):
            if use.mixes_features:
                # A packed matrix and its separate parts differ in their number of rows, but not in a row's length.
                width = use.piece.size // max(use.piece.shape[0], 1) if use.kind == "matrix" else use.piece.size
                dilation = max(map(int, re.findall(r"\d+", str(call.arguments.get("dilation")))), default=1)
                history = _History(history.depth + 1, (width, *history.sizes[:2]), 0, history.source, dilation)
        histories.update(dict.fromkeys(call.outputs, history))
    return histories
