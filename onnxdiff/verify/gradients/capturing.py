"""Give a live model's capture the gradients that a stored one holds."""

import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.draws import upstream_gradients
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import LOSS
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import gradient_carriers
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.recording.trainer import Arrays, stored
from onnxdiff.recording.value_gradients import GradientWatcher, fitting
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import attempt


def with_gradients(side: Side, capture: Capture, upstream: Arrays | None = None) -> Capture:
    """`upstream` is by the outputs' paths. Raises `NotEvaluable` where the side cannot take them."""
    job = partial(_gradients, upstream_gradients(capture) if upstream is None else upstream)
    return replace(capture, gradients=side.perform(job, "running the model's backward pass"))


def _gradients(upstream: Arrays, side: Any) -> Arrays:
    """The values' come from the recorded calls. The parameters' are the model's own, so that a hook shows."""
    capture, folder = side.recording.capture, side.recording.tensors.path.parent
    graph, carriers = Graph(capture, (capture.outputs[path] for path in upstream)), gradient_carriers(capture)
    request = BackwardPass.of(
        Program.of(graph.calls, graph.outputs), capture.tensors.__getitem__, carriers.__contains__, upstream.values()
    )
    own = side.trainer.gradients(upstream)
    watcher = GradientWatcher(side.converter, folder / f"{uuid.uuid4().hex}.tensors")
    leaves = side.recording.differentiate(request, watcher.watch).arrays
    if watcher.failure:
        raise watcher.failure
    inputs = {name: array for name, array in leaves.items() if capture.values[name].kind == "input"}
    return stored(fitting(capture, {**watcher.gradients, **inputs, **own}), folder)


def with_gradients_like(side: Side, own: Evaluator, other: Capture) -> Evaluator:
    """A live side is given the gradients that the other's outputs got. One that cannot take them stays without."""
    if not side.live or other.gradients is None:
        return own
    upstream, read = None, {name for call in other.calls for name in call.inputs}
    pairs = [(pair.path, pair.a, pair.b) for pair in pair_outputs(own.capture, other)]
    if LOSS not in other.outputs and read.isdisjoint(other.outputs.values()):
        upstream = {
            path: np.array(other.gradients[b])
            for path, a, b in pairs
            if a and b and b in other.gradients and own.capture.values[a].shape == other.values[b].shape
        }
    return replace(own, capture=attempt(with_gradients, side, own.capture, upstream) or own.capture)
