"""The gradients that are audited are those of the recorded calls. Are they the ones that the model trains with?

A gradient hook is no call. Nor is a custom backward that the recording could not hear, as when a live model holds an
`apply` that was bound before onnxdiff listened.
"""

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import LOSS
from onnxdiff.core.report import Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.backward import TrialBuilder, seeded
from onnxdiff.judge.single.part import Part
from onnxdiff.judge.training.model_gradients import widest
from onnxdiff.reference import tolerances
from onnxdiff.reference.formats import is_float
from onnxdiff.sides.side import Side


def check_own_backward(side: Side, capture: Capture) -> Part:
    paths = [LOSS] if LOSS in capture.outputs else list(capture.outputs)
    values = {path: capture.values[capture.outputs[path]] for path in paths}
    upstream = {path: seeded(n, x.shape) for n, (path, x) in enumerate(values.items()) if is_float(x.dtype) and x.size}
    graph = Graph(capture, (capture.outputs[path] for path in upstream))
    if not any(value.requires_grad and value.kind == "parameter" for value in capture.values.values()) or not upstream:
        return Part()
    try:
        if any(call.random for call in graph.calls):
            raise NotEvaluable("it draws other random numbers in each run")
        stray = widest(side.gradients(upstream), _replayed(side, graph, list(upstream.values())))
    except NotEvaluable as error:
        message = f"The model's own backward pass was not checked, so a gradient hook would not show: {error}."
        return Part(notes=(Finding("unexplained", message, phase="backward"),))
    if stray is None or stray[1] <= tolerances.UNRECORDED:
        return Part()
    name, _, largest, scale = stray
    call = next(iter(graph.consumers[name]), None)
    finding = Finding(
        "unexplained",
        f"The model's own backward pass gives {name} another gradient than its recorded calls do.",
        call.place if call else None,
        phase="backward",
        side="a",
        fix="Look for a gradient hook or a custom backward, on this weight or after it. If it is meant, accept this.",
        evidence=f"They differ by up to {largest:.3g}, at a scale of {scale:.3g}.",
        region=call.index if call else None,
    )
    return Part(findings=(finding,))


def _replayed(side: Side, graph: Graph, upstream: list[np.ndarray]) -> dict[str, np.ndarray]:
    capture, builder = graph.capture, TrialBuilder()
    for name in dict.fromkeys([*(name for call in graph.calls for name in call.inputs), *graph.outputs]):
        if name not in graph.producer:
            builder.leaf(name, capture.tensors[name], wanted=capture.values[name].requires_grad)
    for call in graph.calls:
        builder.call(call, call.inputs, call.outputs, {})
    trial = builder.build(side.differentiate, list(zip(graph.outputs, upstream, strict=True)))
    return {str(name): array for name, array in trial.dense(trial.run()).items()}
