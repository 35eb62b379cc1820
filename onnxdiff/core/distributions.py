"""What a random call gives at given quantiles. With equal quantiles, two frameworks draw alike."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from onnxdiff.core.operations import label

_LEVELS = 1 << 14
_NORMAL = np.array([NormalDist().inv_cdf((level + 0.5) / _LEVELS) for level in range(_LEVELS)])


def quantiles(size: int, draw: int = 0) -> np.ndarray:
    """Those of a model's `draw`-th call that gives this many numbers. Draws of other sizes may come in any order."""
    return np.random.default_rng([size, draw]).random(size)


def at_quantiles(op: str, arguments: Mapping[str, Any], shares: np.ndarray) -> np.ndarray | None:
    """`arguments` include the operands, by role. None for a distribution that is not known here."""

    def given(default: Any, *names: str) -> Any:
        return next((np.asarray(arguments[x], np.float64) for x in names if arguments.get(x) is not None), default)

    match label(op).removesuffix("like"):
        case "rand" | "uniform":
            low, high = given(0.0, "min", "from"), given(1.0, "max", "to")
            return np.asarray(low + (high - low) * shares)
        case "randn" | "normal" | "standardnormal" | "gaussian":
            levels = np.minimum(shares * _LEVELS, _LEVELS - 1).astype(int)
            return np.asarray(given(0.0, "mean") + given(1.0, "std") * _NORMAL[levels])
        case "bernoulli" if (chance := given(None, "p", "input", "x", "self")) is not None:
            return np.asarray(shares >= 1 - chance)  # As `floor(chance + rand)` and `rand >= rate` have it.
        case "randint" if (low := given(None, "low", "high")) is not None:
            high = given(None, "high") if arguments.get("low") is not None else None
            low, high = (0, low) if high is None else (low, high)
            return np.asarray(np.floor(low + (high - low) * shares))
        case "randperm":
            return np.argsort(shares)
        case "exponential":
            return np.asarray(-np.log1p(-shares) / given(1.0, "lam", "lambd"))
    return None


def is_known(op: str) -> bool:
    return at_quantiles(op, {"p": 0.5, "high": 1}, np.full(1, 0.5)) is not None
