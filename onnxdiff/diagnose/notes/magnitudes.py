"""Warn of values so large that a fault behind them changes nothing."""

from collections.abc import Iterator

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.draws import is_mask
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.report import Finding, SideName, finding_at
from onnxdiff.core.views import view_of

_HUGE = 1e4  # Beside the square of this, float32 loses anything that is added, up to 1.
_SATURATED = 20  # From here on, a sigmoid gives exactly 1 in float32.
_SATURATING = frozenset({"sigmoid", "hardsigmoid", "tanh", "hardtanh", "relu6", "softmax"})
_SAMPLE = 509
_FIX = "Use inputs of ordinary size, and trained weights or --random-weights."


def magnitude_notes(graph: Graph, side: SideName) -> Iterator[Finding]:
    """One for the first call that reads huge values, and one for the first that is saturated."""
    waiting = {"huge", "saturated"}
    for call in graph.calls:
        # Masks and positions are as large as they are meant to be.
        operand = next((x for x in call.inputs if x not in graph.fixed and x not in graph.tables), None)
        if operand is None or not (graph.computes(call) and is_float(graph.capture.values[operand].dtype)):
            continue
        size, name = view_of(graph.capture.tensors, operand).applied(_usual_size), short_name(call.place.op)
        if size > _HUGE:
            kind, message = "huge", "Beside values so large, a wrong epsilon or bias may not show."
        elif size > _SATURATED and label(call.place.op) in _SATURATING:
            kind, message = "saturated", "It is saturated, so a fault in it or before it may not show in the output."
        else:
            continue
        if kind in waiting:
            waiting.remove(kind)
            message = f"{name} reads values of about {size:.2g}. {message}"
            yield finding_at(side, call.place, "unexplained", message, fix=_FIX)


def _usual_size(array: np.ndarray) -> float:
    """The median of a sample, without zeros. Masked scores have no usual size."""
    sample = real(np.asarray(array.flat[:: array.size // _SAMPLE | 1]))
    sizes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    if not sizes.size or (sample.min() < -_HUGE / 2 and is_mask(sample)):
        return 0.0
    return float(np.median(sizes))
