"""Other values for the weights that are zero or constant, as freshly built ones are."""

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.draws import around
from onnxdiff.core.layout import squeezed
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Arrays
from onnxdiff.core.views import view_of
from onnxdiff.verify.fresh_values import FreshExperiments


def constant_weights(fresh: FreshExperiments) -> dict[SideName, Arrays]:
    """Alike where they pair. A matrix of zeros that only one side uses, such as an adapter's, gets its own."""
    models, random, found = fresh.models, np.random.default_rng(0), dict[SideName, Arrays]()
    for side in SIDES:
        graph, drawn = models.graphs[side], dict(fresh.weights[side])
        for name, value in graph.capture.values.items():
            lone = value.kind == "parameter" and name not in models.paired[side] and graph.consumers.get(name)
            matrix = value.requires_grad and is_float(value.dtype) and len(squeezed(value.shape)) > 1
            if lone and matrix and not models.absorbed and not view_of(graph.capture.tensors, name).computed(np.any):
                drawn[name] = around(np.zeros(value.shape, value.dtype), random)
        found[side] = drawn
    # What no checkpoint holds is the model's own work, and cannot be loaded.
    if any(name in models.graphs[side].capture.unsaved for side in SIDES for name in found[side]):
        return {"a": {}, "b": {}}
    return found
