"""Carry B's gradients or later weights over to A's parameters."""

from dataclasses import replace

import numpy as np

from onnxdiff.judge.bench import Bench
from onnxdiff.match.transfer import Borrowed
from onnxdiff.sides.trainer import Arrays


def as_in_a(bench: Bench, arrays: Arrays, base: Arrays | None = None) -> Arrays:
    """Each is made when it is asked for. Elements with no partner in `arrays` come from `base`, or are zero."""
    a, b = bench.sides["a"].capture, bench.sides["b"].capture
    pairs = [pair for pair in bench.weights if pair.layout and pair.b.piece.parameter in arrays]
    values = {name: a.values[name] for name in (pair.a.piece.parameter for pair in pairs)}
    zeros = {name: np.broadcast_to(np.zeros((), value.dtype), value.shape) for name, value in values.items()}
    return Borrowed(pairs, replace(a, tensors=base or zeros), replace(b, tensors=arrays))
