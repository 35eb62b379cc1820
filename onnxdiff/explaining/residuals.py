"""How close a plan's output comes to the observed one, measured against what rounding leaves open."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import ml_dtypes
import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, rms
from onnxdiff.explaining.modes import ReducedPrecision
from onnxdiff.explaining.network import Arrays, Network, Plan
from onnxdiff.reference import tolerances

_DRAWS = 4
_MOST_DRAWS = 16  # for the few elements that a rare jump reaches
_CONTROL_SCALES = (1.137, 1.291, 1.423, 1.579, 1.733, 1.871)
_FAR = 1e30  # stands for NaN against a number
_REMEMBERED_ELEMENTS = 1 << 25


class Residuals:
    """All outputs are one flat vector here. Residuals are in units of each element's own float32 noise."""

    def __init__(self, network: Network, observed: Sequence[np.ndarray]) -> None:
        self.network = network
        self.observed = _flat(observed)
        self._dtypes = [array.dtype for array in observed]
        self._runs: dict[object, np.ndarray] = {}
        network.anchor({})
        plain = self.output({})
        self._last_bit = _flat([_last_bit(x, dtype) for x, dtype in zip(network.run({}), self._dtypes, strict=True)])
        noise = np.median([gap(self.output({}, draw), plain) for draw in range(_DRAWS)], axis=0)
        noise = np.where(np.isfinite(noise), noise, 0.0) + self._last_bit
        parts = np.split(noise, np.cumsum([x.size for x in observed])[:-1])
        self._unit = _flat([part + (np.median(part) or part.mean() or 1 / _FAR) for part in parts if part.size])

    def output(self, plan: Plan, draw: int | None = None) -> np.ndarray:
        key = frozenset(plan.items()), draw
        if key not in self._runs:
            if len(self._runs) * self.observed.size > _REMEMBERED_ELEMENTS:
                del self._runs[next(iter(self._runs))]
            self._runs[key] = _flat(list(map(_as_saved, self.network.run(plan, draw), self._dtypes)))
        return self._runs[key]

    def residual(self, plan: Plan) -> np.ndarray:
        return self._apart(self.observed, self.output(plan))

    def effect(self, plan: Plan) -> np.ndarray:
        return self._apart(self.output(plan), self.output({}))

    def score(self, plan: Plan) -> float:
        """Lower is closer. A mean of logarithms sees both a faint error everywhere and jumps in a few places."""
        return log_size(self.residual(plan))

    def gain(self, old: Plan, new: Plan) -> float:
        """The logarithm of how many times closer `new` comes, typically or in RMS."""
        before, after = (np.log(rms(self.residual(plan)) + 1) for plan in (old, new))
        return max(self.score(old) - self.score(new), float(before - after))

    def noise(self, plan: Plan, draw: int) -> np.ndarray:
        """What other honest kernels change. Rounding to a narrow format magnifies that, layer after layer."""
        return np.abs(self._apart(self.output(plan, draw), self.output(plan))) + self._last_bit / self._unit

    def fits(self, plan: Plan, *, in_place: bool = False) -> bool:
        """Whether the residual is no more than rounding. With `in_place`, a jump only excuses its own elements."""
        residual = np.abs(self.residual(plan))
        draws = [self.noise(plan, draw) for draw in range(_DRAWS)]
        if log_size(residual) > max(map(log_size, draws)) + tolerances.RESIDUAL + 1 / np.sqrt(residual.size):
            return False
        envelope = np.max(draws, axis=0)
        for draw in range(_DRAWS, _MOST_DRAWS):
            allowed = tolerances.OUTLIER * (envelope + np.median(envelope))
            if (residual <= allowed).all() if in_place else (np.sort(residual) <= np.sort(allowed)).all():
                return True
            envelope = np.maximum(envelope, self.noise(plan, draw))
        return False

    @cached_property
    def freedom(self) -> float:
        """How many independent numbers the output amounts to: two unrelated errors have a squared cosine of 1 in it."""
        plans = (
            dict.fromkeys(self.network.layers, ReducedPrecision("tf32", "away", scale=scale))
            for scale in _CONTROL_SCALES
        )
        signs = [np.sign(effect) for effect in map(self.effect, plans) if effect.any()]
        squares = [(a @ b) ** 2 / ((a @ a) * (b @ b)) for a, b in combinations(signs, 2)]
        return 1 / max(float(np.mean(squares)), 1 / self.observed.size) if squares else 1.0

    def _apart(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(a < b, -1, 1) * np.minimum(gap(a, b) / self._unit, _FAR)


def log_size(vector: np.ndarray) -> float:
    return float(np.log1p(np.square(vector)).mean() / 2)


def _flat(arrays: Arrays | Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([real(np.asarray(array)).ravel() for array in arrays])


def _as_saved(result: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Saving in 16 bits is one more jump, and no allowance: that would cover a whole run in 16 bits too."""
    with np.errstate(over="ignore"):
        return result.astype(dtype) if is_float(dtype) and dtype.itemsize == 2 else result


def _last_bit(result: np.ndarray, saved_as: np.dtype) -> np.ndarray:
    if not is_float(result.dtype):
        return np.zeros(result.shape)
    kind = ml_dtypes.finfo(np.float32 if result.dtype == np.float64 and saved_as == np.float32 else result.dtype)
    size = np.abs(real(result))
    return float(kind.eps) / 2 * np.where(np.isfinite(size), size, 0.0) + float(kind.smallest_subnormal)
