"""Stands in for a checkpoint. A reference needs a model with the same weights in every run."""

import numpy as np

_random = np.random.RandomState(0)
HIDDEN, HIDDEN_BIAS, HEAD, HEAD_BIAS = (
    _random.uniform(-0.5, 0.5, shape).astype("float32") for shape in [(16, 8), 16, (3, 16), 3]
)
