"""Trace NaN and Inf in the outputs to the call that first makes them."""

from collections.abc import Iterator

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, Finding, SideName, finding_at
from onnxdiff.core.text import sentence
from onnxdiff.judge.blame import place_of
from onnxdiff.judge.model_pair import ModelPair


def nonfinite_notes(graph: Graph, side: SideName, owner: str) -> Iterator[Finding]:
    if found := _origin(graph):
        call, value = found
        what = "NaN" if np.isnan(real(graph.capture.tensors[value])).any() else "Inf"
        source = (
            f"{short_name(call.place.op)} first makes" if call else f"{graph.capture.values[value].kind} {value} holds"
        )
        message = sentence(f"{owner}'s {source} the {what} that reaches the output.")
        yield finding_at(side, place_of(call), "unexplained", message)


def one_sided(models: ModelPair) -> SideName | None:
    """The side whose outputs are NaN or Inf where the other's are not, if any."""
    captures = [models.sides[side].capture for side in SIDES]
    for values in zip(models.graphs["a"].outputs, models.graphs["b"].outputs, strict=True):
        a, b = (real(capture.tensors[value]) for capture, value in zip(captures, values, strict=True))
        if a.shape == b.shape:
            if (np.isnan(a) & ~np.isnan(b) | np.isinf(a) & np.isfinite(b)).any():
                return "a"
            if (np.isnan(b) & ~np.isnan(a) | np.isinf(b) & np.isfinite(a)).any():
                return "b"
    return None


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
