"""Pair the values that both models read into Python, so that the calls behind them are judged too.

Libraries read much that the other side never does, to check a mask or to log. So two readouts pair only if they have
one shape and equally many weights behind them. A tensor that is left in a new attribute pairs by that one's name.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Capture, Readout
from onnxdiff.core.graph import calls_behind, casts, moves
from onnxdiff.core.layout import squeezed
from onnxdiff.core.mode import ATTRIBUTE, READ
from onnxdiff.core.operations import label
from onnxdiff.core.place import Place, short_location
from onnxdiff.match.alignment import align
from onnxdiff.match.outputs import OutputPair

_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_OF_THE_SHAPE = ("numel", "shape")
"""Paddle gives these as tensors. No weight goes into them, so a test for an empty cache is no test of what it holds."""


def pair_readouts(a: Capture, b: Capture, outputs: Sequence[OutputPair]) -> list[OutputPair]:
    """Only those that the compared outputs leave out."""
    shared = [pair for pair in outputs if pair.a and pair.b]
    own, other = _described(a, [x.a or "" for x in shared]), _described(b, [x.b or "" for x in shared])

    def scores(row: int, columns: slice) -> np.ndarray:
        mine = own[row]
        return np.array(
            [(x.form == mine.form) * (mine.is_float + (x.operation == mine.operation)) for x in other[columns]], float
        )

    pairs = [(own[row], other[column]) for row, column in align(len(own), len(other), scores)] if own and other else []
    return [
        OutputPair(READ + _name(x.readout.place), x.readout.value, y.readout.value)
        for x, y in pairs
        if not (x.judged and y.judged)
    ]


def _name(place: Place) -> str:
    return place.op if place.op.startswith(ATTRIBUTE) else short_location(place)


@dataclass(frozen=True)
class _Read:
    readout: Readout
    form: Hashable
    operation: Hashable
    is_float: bool
    judged: bool


def _described(capture: Capture, outputs: Sequence[str]) -> list[_Read]:
    if not capture.readouts:
        return []
    judged = {value for call in calls_behind(capture, outputs) for value in call.outputs}
    # One bit for each matrix. Packed and separate matrices differ in number, but not in their total size.
    weights = [value for value in capture.values.values() if value.kind == "parameter" and len(value.shape) > 1]
    behind = {value.name: 1 << position for position, value in enumerate(weights)}
    recent: dict[str, tuple[str, ...]] = {}
    for call in capture.calls:
        read = () if label(call.place.op) in _OF_THE_SHAPE else call.inputs
        behind |= dict.fromkeys(call.outputs, reduce(or_, (behind.get(name, 0) for name in read), 0))
        before = recent.get(call.inputs[0], ()) if call.inputs else ()
        recent |= dict.fromkeys(
            call.outputs, before if moves(call) or casts(call) else (label(call.place.op), *before[:2])
        )
    found = []
    for readout in {each.value: each for each in _with_compared_values(capture) if recent.get(each.value)}.values():
        value, bits = capture.values[readout.value], behind[readout.value]
        size = sum(weight.size for position, weight in enumerate(weights) if bits >> position & 1)
        floats = is_float(value.dtype)
        # A check on an input is spelt in many ways that mean other things, so there more of the calls must be alike.
        operation = recent[value.name][: 1 if size or floats else None]
        form = squeezed(value.shape), floats, value.dtype == "bool", size
        if readout.place.op.startswith(ATTRIBUTE):
            found.append(_Read(readout, (*form[:-1], readout.place.op), (), floats, judged=False))
        else:
            found.append(_Read(readout, form, operation, floats and bool(size), value.name in judged))
    return found


def _with_compared_values(capture: Capture) -> Iterator[Readout]:
    """`if x.item() > 0` reads a number, and `if x > 0` a truth value that is made from that number."""
    producers = {value: call for call in capture.calls for value in call.outputs}
    for readout in capture.readouts:
        call = producers.get(readout.value)
        if call and call.fragment and not _COMPARISONS.isdisjoint(call.fragment.op_types) and len(call.inputs) == 1:
            yield replace(readout, value=call.inputs[0])
        yield readout
