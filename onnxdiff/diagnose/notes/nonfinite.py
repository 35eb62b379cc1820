"""Trace NaN and Inf in the outputs to the call that first makes them."""

from collections.abc import Iterator

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import Finding, SideName, finding_at
from onnxdiff.core.text import sentence
from onnxdiff.verify.alignment import place_of


def nonfinite_notes(graph: Graph, side: SideName, owner: str) -> Iterator[Finding]:
    if found := _origin(graph):
        call, value = found
        what = "NaN" if np.isnan(real(graph.capture.tensors[value])).any() else "Inf"
        source = (
            f"{short_name(call.place.op)} first makes" if call else f"{graph.capture.values[value].kind} {value} holds"
        )
        message = sentence(f"{owner}'s {source} the {what} that reaches the output.")
        yield finding_at(side, place_of(call), "unexplained", message)


def _origin(graph: Graph) -> tuple[Call | None, str] | None:
    """Follow such values back from the outputs, so that a mask of -inf that does no harm is not blamed."""
    value = next((value for value in graph.outputs if _has_any(graph.capture, value)), None)
    while value is not None:
        call = graph.producer.get(value)
        before = [name for name in call.inputs if _has_any(graph.capture, name)] if call else []
        if np.isnan(real(graph.capture.tensors[value])).any():
            with_nan = [name for name in before if np.isnan(real(graph.capture.tensors[name])).any()]
            before = with_nan or before
        if not before:
            return call, value
        value = before[0]
    return None


def _has_any(capture: Capture, value: str) -> bool:
    return not np.isfinite(real(capture.tensors[value])).all()
