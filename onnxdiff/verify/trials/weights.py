"""Other values for the weights that are zero or constant, as freshly built ones are."""

from collections.abc import Container

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float
from onnxdiff.core.capture import Capture
from onnxdiff.core.draws import around
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import squeezed
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.trial import Arrays
from onnxdiff.core.views import view_of
from onnxdiff.verify.fresh_values import FreshExperiments


def constant_weights(fresh: FreshExperiments, folded: Container[str]) -> dict[SideName, Arrays]:
    """Alike where they pair or have one name, and else each on its own. The sync has computed others from `folded`."""
    models, random = fresh.models, np.random.default_rng(0)
    found = {side: dict(fresh.weights[side]) for side in SIDES}
    idle_in_b = _idle(models.graphs["b"])
    for side in SIDES:
        graph, other = models.graphs[side], models.graphs[opposite(side)].capture
        for name, value in graph.capture.values.items():
            trained = value.kind == "parameter" and value.requires_grad and is_float(value.dtype)
            if not trained or name in models.paired[side] or name in folded or not graph.consumers.get(name):
                continue
            # A spare bias in the port stays zero, unless a checkpoint of B has a value for it.
            counts = side == "b" or len(squeezed(value.shape)) > 1 or name in idle_in_b
            view = view_of(graph.capture.tensors, name)
            if counts and name not in found[side] and view.computed(is_constant):
                found[side][name] = drawn = around(array := view.read(), random)
                if name in other.values and name not in found[opposite(side)] and _equals(other, name, array):
                    found[opposite(side)][name] = drawn
    # What no checkpoint holds is the model's own work, and cannot be loaded.
    if any(name in models.graphs[side].capture.unsaved for side in SIDES for name in found[side]):
        return {"a": {}, "b": {}}
    return dict(found)


def _equals(capture: Capture, name: str, array: np.ndarray) -> bool:
    value = capture.values[name]
    return (value.shape, value.dtype) == (array.shape, array.dtype.name) and np.array_equal(
        capture.tensors[name], array
    )


def _idle(graph: Graph) -> set[str]:
    """The weights that the model holds and does not apply."""
    values = graph.capture.values
    return {name for name, value in values.items() if value.kind == "parameter" and not graph.consumers.get(name)}
