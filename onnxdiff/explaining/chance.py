"""Among many plans, one comes somewhat closer to any gap. An explanation must come closer than that."""

from dataclasses import replace
from math import comb, log

from onnxdiff.explaining.modes import FAMILIES
from onnxdiff.explaining.network import Plan
from onnxdiff.explaining.trials import Trials, rms

LEAST_GAIN = log(1.4)
_LEAST_GAIN_OF_WEIGHTS = log(1.1)  # they make half of the squared error, where activations make the other half
_ODDS = log(1000)
_SIZE_RANGE = 4.0  # between the error of one run and that of another like it, in a short output


def weights_only(plan: Plan) -> Plan:
    """The part of a plan that is repeatable at any depth."""
    return {layer: replace(mode, reach="weights") for layer, mode in plan.items()}


def beats_chance(trials: Trials, plan: Plan) -> bool:
    """An unrelated error in n independent numbers shrinks a gap k-fold with a probability of about k to the -n."""
    if not plan:
        return False
    gain = trials.gain({}, plan)
    if gain > LEAST_GAIN and gain > _needed(trials, len(plan)):
        return True
    gain = log((rms(trials.residual({})) + 1) / (rms(trials.residual(weights_only(plan))) + 1))
    return gain > _LEAST_GAIN_OF_WEIGHTS and gain > _needed(trials, len(plan))


def stays_possible(trials: Trials, plan: Plan) -> bool:
    """Whether some of the plan's layers could give a gap of this size, and the output would be too short to show it."""
    effect = trials.effect(plan)
    if rms(trials.residual({})) > _SIZE_RANGE * rms(effect):
        return False
    left = min(rms(trials.noise(plan, 0)), rms(effect - trials.effect(weights_only(plan))))
    return log((rms(effect) + 1) / (left + 1)) < _needed(trials, len(plan) // 2)


def _needed(trials: Trials, size: int) -> float:
    layers = len(trials.network.layers)
    return (log(layers * comb(layers, size) * sum(map(len, FAMILIES))) + _ODDS) / trials.freedom
