"""Test whether an explanation comes closer than the best of many plans would by chance."""

from dataclasses import replace
from math import comb, log

from onnxdiff.core.arrays import rms
from onnxdiff.explaining.modes import FAMILIES
from onnxdiff.explaining.network import Plan
from onnxdiff.explaining.residuals import Residuals

LEAST_GAIN = log(1.4)
_LEAST_GAIN_OF_WEIGHTS = log(1.1)  # they make half of the squared error, where activations make the other half
_ODDS = log(1000)
_SIZE_RANGE = 4.0  # between the error of one run and that of another like it, in a short output


def weights_only(plan: Plan) -> Plan:
    """The part of a plan that is repeatable at any depth."""
    return {layer: replace(mode, reach="weights") for layer, mode in plan.items()}


def beats_chance(residuals: Residuals, plan: Plan) -> bool:
    """An unrelated error in n independent numbers shrinks a gap k-fold with a probability of about k to the -n."""
    if not plan:
        return False
    gain = residuals.gain({}, plan)
    if gain > LEAST_GAIN and gain > _needed(residuals, len(plan)):
        return True
    gain = log((rms(residuals.residual({})) + 1) / (rms(residuals.residual(weights_only(plan))) + 1))
    return gain > _LEAST_GAIN_OF_WEIGHTS and gain > _needed(residuals, len(plan))


def stays_possible(residuals: Residuals, plan: Plan) -> bool:
    """Whether some of the plan's layers could give a gap of this size, and the output would be too short to show it."""
    effect = residuals.effect(plan)
    if rms(residuals.residual({})) > _SIZE_RANGE * rms(effect):
        return False
    left = min(rms(residuals.noise(plan, 0)), rms(effect - residuals.effect(weights_only(plan))))
    return log((rms(effect) + 1) / (left + 1)) < _needed(residuals, len(plan) // 2)


def _needed(residuals: Residuals, size: int) -> float:
    layers = len(residuals.network.layers)
    return (log(layers * comb(layers, size) * sum(map(len, FAMILIES))) + _ODDS) / residuals.freedom
