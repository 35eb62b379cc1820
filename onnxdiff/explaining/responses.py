"""A linear model of the gap: a sum of what rounding each layer's weights does to the output.

How an activation rounds depends on its last bits, so after a few layers in reduced precision no emulation repeats it.
How a weight rounds never changes. That part adds up over the layers, and least squares finds it at any depth.
"""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear

from onnxdiff.core.place import Place
from onnxdiff.explaining.chance import weights_only
from onnxdiff.explaining.modes import ReducedPrecision
from onnxdiff.explaining.residuals import Residuals

_MOST_ELEMENTS = 1 << 16
_RIDGE = 1e-9


@dataclass(frozen=True)
class Responses:
    layers: tuple[Place, ...]
    matrix: np.ndarray
    """One column for each layer."""
    rows: np.ndarray
    """The elements of the output that it covers."""

    def chosen(self, gap: np.ndarray) -> list[Place]:
        """The layers whose responses add up to the gap most nearly."""
        gap = gap[self.rows]
        shares = lsq_linear(self.matrix, gap, bounds=(0, 1), method="bvls").x if self.matrix.any() else []
        on = {layer for layer, share in zip(self.layers, shares, strict=False) if share > 0.5}
        for _ in self.layers:
            costs = self._costs(gap - self._sum(on), on)
            if costs.min() >= 0:
                break
            on ^= {self.layers[int(costs.argmin())]}
        return [layer for layer, column in zip(self.layers, self.matrix.T, strict=True) if layer in on and column.any()]

    def ranked(self, residual: np.ndarray, on: Container[Place]) -> list[Place]:
        """The layers, by how much switching each over promises to remove."""
        return [self.layers[index] for index in np.argsort(self._costs(residual[self.rows], on), kind="stable")]

    def evidence(self, gap: np.ndarray, on: Container[Place], freedom: float) -> dict[Place, float]:
        """For each layer, the log odds that it is rightly in or out of `on`, whatever the other layers do."""
        gap, gram = gap[self.rows], self.matrix.T @ self.matrix
        spare = min(freedom, len(gap)) - len(self.layers)
        if spare < 1 or not gram.any():
            return dict.fromkeys(self.layers, 0.0)
        inverse = np.linalg.inv(gram + np.diag(_RIDGE * np.diag(gram) + 1))
        shares = inverse @ (self.matrix.T @ gap)
        variances = np.diag(inverse) * (np.square(gap - self.matrix @ shares).sum() + len(gap)) / spare
        odds = (shares - 0.5) / variances
        return {layer: float(x if layer in on else -x) for layer, x in zip(self.layers, odds, strict=True)}

    def _sum(self, on: Container[Place]) -> np.ndarray:
        return self.matrix @ np.array([layer in on for layer in self.layers], float)

    def _costs(self, residual: np.ndarray, on: Container[Place]) -> np.ndarray:
        """By how much switching each layer over would raise the squared residual."""
        signs = np.array([1 if layer in on else -1 for layer in self.layers])
        return np.square(self.matrix).sum(axis=0) + 2 * signs * (residual @ self.matrix)


def measure(residuals: Residuals, mode: ReducedPrecision) -> Responses:
    """One run for each layer, from that layer on."""
    network, size = residuals.network, residuals.observed.size
    network.anchor({})
    rows = np.random.default_rng(0).permutation(size)[:_MOST_ELEMENTS]
    plans = [weights_only({layer: mode}) for layer in network.layers]
    return Responses(network.layers, np.stack([residuals.effect(plan)[rows] for plan in plans], axis=1), rows)
