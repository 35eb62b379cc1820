"""Sets of values that a function may take for granted without checking. It owes a derivative only within its set."""

import numpy as np

from onnxdiff.core.arrays import real, relative_gap
from onnxdiff.reference import tolerances


def is_square(x: np.ndarray) -> bool:
    return x.ndim >= 2 and x.shape[-1] == x.shape[-2] > 1


def is_symmetric(x: np.ndarray) -> bool:
    return is_square(x) and relative_gap(x, x.swapaxes(-1, -2)) <= tolerances.VISIBLE


def is_triangular(x: np.ndarray) -> bool:
    return is_square(x) and not (np.triu(x, 1).any() and np.tril(x, -1).any())


def is_log_probabilities(x: np.ndarray) -> bool:
    if not (x.ndim and x.size and x.shape[-1] > 1 and (x <= 0).all()):
        return False
    return bool(np.allclose(np.exp(real(x)).sum(-1), 1, rtol=tolerances.VISIBLE))


DOMAINS = (is_symmetric, is_triangular, is_log_probabilities)


def symmetric(direction: np.ndarray) -> np.ndarray:
    return (direction + direction.swapaxes(-1, -2)) / 2


def keeping_the_sum(log_probabilities: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return np.asarray(direction - (np.exp(log_probabilities) * direction).sum(-1, keepdims=True))
