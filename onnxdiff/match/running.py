"""Run calls and cones in their own dtypes: quickly, and with no bounds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.regions import Subgraph
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference.evaluate import move
from onnxdiff.reference.runtime import run_fragment


def run_call(side: Evaluator, call: Call, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """In ONNX Runtime where the audit trusts that, and else natively."""
    inputs = side.in_own_types(call, inputs)
    if (fragment := side.fragment_for(call, inputs)) and side.audits[call.index].result != "runtime":
        with suppress(NotEvaluable):
            return move(fragment, inputs) if fragment.moves_only else run_fragment(fragment, inputs)
    return side.run(call, inputs)


def run_subgraph(
    side: Evaluator, subgraph: Subgraph, feed: Callable[[int], np.ndarray], weights: Mapping[str, np.ndarray]
) -> np.ndarray:
    """`feed` gives an earlier region's value, and `weights` replace some of the side's own."""
    known: dict[str, np.ndarray] = {}

    def read(reader: int | None, value: str) -> np.ndarray:
        if (source := subgraph.feeds.get((reader, value))) is not None:
            return feed(source)
        if value not in known:
            known[value] = weights[value] if value in weights else side.capture.tensors[value]
        return known[value]

    for call in subgraph.calls:
        results = run_call(side, call, [read(call.index, value) for value in call.inputs])
        known.update(zip(call.outputs, results, strict=True))
    return read(None, subgraph.output)
