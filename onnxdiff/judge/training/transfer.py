"""Carry B's gradients or later weights over to A's parameters."""

from dataclasses import replace

import numpy as np

from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.match.transfer import TransferredWeights
from onnxdiff.recording.trainer import Arrays


def as_in_a(models: ModelPair, arrays: Arrays, base: Arrays | None = None) -> Arrays:
    """Each is made when it is asked for. Elements with no partner in `arrays` come from `base`, or are zero."""
    a, b = models.sides["a"].capture, models.sides["b"].capture
    pairs = [pair for pair in models.weights if pair.layout and pair.b.piece.parameter in arrays]
    values = {name: a.values[name] for name in (pair.a.piece.parameter for pair in pairs)}
    zeros = {name: np.broadcast_to(np.zeros((), value.dtype), value.shape) for name, value in values.items()}
    return TransferredWeights(pairs, replace(a, tensors=base or zeros), replace(b, tensors=arrays))
