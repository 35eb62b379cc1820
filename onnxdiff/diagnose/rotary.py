"""Find where a rotary embedding cuts its input in two, and which features it then turns together."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, calls_behind, casts, moves
from onnxdiff.core.operations import label
from onnxdiff.reference.evaluate import move

PAIRS = {"interleaved": "interleaved pairs (0, 1), (2, 3)", "halves": "half-split pairs (i, i + width / 2)"}


def rotary_cuts(graph: Graph, calls: tuple[Call, ...]) -> Iterator[tuple[str, Call, set[str]]]:
    """The calls that cut a rotary embedding's input in two: how, and all the values of that embedding."""
    for call in calls:
        if (style := _style(graph, call)) is None:
            continue
        values, tables = {call.inputs[0]}, set[str]()
        for later in graph.calls:
            turns = label(later.place.op) in ("neg", "mul", "add", "sub") or moves(later) or casts(later)
            if turns and not values.isdisjoint(later.inputs):
                values.update(later.outputs)
                tables.update(x for x in later.inputs if x in graph.tables and label(later.place.op) == "mul")
        if tables:
            arranging = (x for c in calls_behind(graph.capture, tables) if moves(c) for x in c.outputs)
            yield style, call, values.union(arranging) - {call.inputs[0]}


def _style(graph: Graph, call: Call) -> Literal["interleaved", "halves"] | None:
    if call.fragment is None or not moves(call) or len(call.inputs) != 1 or call.inputs[0] in graph.tables:
        return None
    shape, size = graph.shape(call.inputs[0]), graph.size(call.inputs[0])
    if 2 * graph.size(call.outputs[0]) != size or not size:
        return None
    taken = move(call.fragment, [np.arange(size).reshape(shape)])[0].ravel()
    if len(np.unique(taken % 2)) == 1:
        return "interleaved"
    width = 2 * graph.shape(call.outputs[0])[-1]
    return "halves" if len(np.unique(taken % width // (width // 2))) == 1 else None
