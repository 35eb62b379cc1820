"""Other values for the weights that are zero or constant, as freshly built ones are."""

from collections.abc import Container

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float
from onnxdiff.core.draws import around
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import squeezed
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Arrays
from onnxdiff.core.views import view_of
from onnxdiff.verify.fresh_values import FreshExperiments


def constant_weights(fresh: FreshExperiments, folded: Container[str]) -> dict[SideName, Arrays]:
    """Alike where they pair, and else each on its own. `folded` has those that the sync has computed others from."""
    models, random, found = fresh.models, np.random.default_rng(0), dict[SideName, Arrays]()
    idle_in_b = _idle(models.graphs["b"])
    for side in SIDES:
        graph, drawn = models.graphs[side], dict(fresh.weights[side])
        for name, value in graph.capture.values.items():
            trained = value.kind == "parameter" and value.requires_grad and is_float(value.dtype)
            if not trained or name in models.paired[side] or name in folded or not graph.consumers.get(name):
                continue
            # A spare bias in the port stays zero, unless a checkpoint of B has a value for it.
            counts = side == "b" or len(squeezed(value.shape)) > 1 or name in idle_in_b
            if counts and (view := view_of(graph.capture.tensors, name)).computed(is_constant):
                drawn[name] = around(view.read(), random)
        found[side] = drawn
    # What no checkpoint holds is the model's own work, and cannot be loaded.
    if any(name in models.graphs[side].capture.unsaved for side in SIDES for name in found[side]):
        return {"a": {}, "b": {}}
    return found


def _idle(graph: Graph) -> set[str]:
    """The weights that the model holds and does not apply."""
    values = graph.capture.values
    return {name for name, value in values.items() if value.kind == "parameter" and not graph.consumers.get(name)}
