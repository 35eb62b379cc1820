"""LSTM, GRU and RNN.

Adding up worst cases would grow without limit over the steps, although the gates damp real errors. So a few
copies of the recurrence run beside the exact one. Each step disturbs them by its whole allowance, with random signs,
and the bound is how far they stray.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from onnxdiff.reference import tolerances
from onnxdiff.reference.arithmetic import Arithmetic
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import Factor, NoRule, Rule, Step, unchanged

STATE, STATE_WEIGHT = "state", "state weight"
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Sigmoid": lambda x: scipy.special.expit(x),
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0.0),
}
_COPIES = 1 + tolerances.PERTURBED_RUNS


@dataclass(frozen=True)
class _Copies:
    """Arithmetic on arrays whose first axis holds the exact run and then the disturbed ones."""

    arithmetic: Arithmetic
    random: np.random.Generator
    factor: Factor

    def disturb(self, x: np.ndarray, size: np.ndarray) -> np.ndarray:
        signs = self.random.integers(2, size=(_COPIES, *size.shape), dtype=np.int8) * 2 - 1
        signs[0] = 0
        return x + signs * size

    def start(self, x: Bounded) -> np.ndarray:
        return self.disturb(x.value, x.radius)

    def narrowed(self, state: np.ndarray) -> np.ndarray:
        if self.factor is unchanged:
            return state
        known = self.bounded(state)
        return state if (factor := self.factor(known, STATE)) is known else self.start(factor)

    def linear(self, x: np.ndarray, weight: np.ndarray, magnitude: np.ndarray, bias: np.ndarray) -> np.ndarray:
        y = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1) + bias
        size = np.abs(x[0]) @ magnitude.T + np.abs(bias)
        return self.disturb(y, self.arithmetic.units(tolerances.DOT) * size)

    def activate(self, name: str, x: np.ndarray) -> np.ndarray:
        y = _ACTIVATIONS[name](x)
        inner = self.arithmetic.native and name != "Relu"  # Fused cells build tanh from a sigmoid.
        return self.disturb(y, self.arithmetic.units(tolerances.ARITHMETIC) * (np.abs(y[0]) + inner))

    def bounded(self, runs: np.ndarray) -> Bounded:
        strayed = np.abs(runs[1:] - runs[0]).max(0)
        usual = np.sqrt(np.square(strayed).mean(-1, keepdims=True))
        own = self.arithmetic.units(tolerances.ARITHMETIC) * np.abs(runs[0])
        return self.arithmetic.result(runs[0], own, tolerances.MEASURED * np.maximum(strayed, usual))


def _direction(step: Step, index: int, backward: bool, names: list[str]) -> list[Bounded]:
    copies = _Copies(step.arithmetic, np.random.default_rng(index), step.factor)
    w_factor, r_factor = step.factor(step.operands[1]), step.factor(step.operands[2], STATE_WEIGHT)
    w, r = w_factor.value[index], r_factor.value[index]
    # A weight at a tie may have been rounded the other way, which counts as a larger weight's allowance would.
    weight = (step.factor is not unchanged) / step.arithmetic.units(tolerances.DOT)
    w_size, r_size = (np.abs(x.value[index]) + weight * x.radius[index] for x in (w_factor, r_factor))
    (steps, batch, _), size = step.x.shape, r.shape[1]
    biases, given_lengths = step.optional(3), step.optional(4)
    w_bias, r_bias = np.split(np.zeros(2 * len(w)) if biases is None else biases.value[index], 2)
    lengths = np.full(batch, steps) if given_lengths is None else given_lengths.value
    h, c = (
        np.zeros((_COPIES, batch, size)) if state is None else copies.start(state.rearranged(lambda a: a[index]))
        for state in (step.optional(5), step.optional(6))
    )
    driven = copies.linear(copies.start(step.factor(step.x)), w, w_size, w_bias)
    outputs = np.zeros((_COPIES, steps, batch, size))
    for t in reversed(range(steps)) if backward else range(steps):
        fed, new_c = copies.linear(copies.narrowed(h), r, r_size, r_bias), c
        gates = driven[:, t] + fed
        if step.op == "LSTM":
            entry, output, forget = np.split(copies.activate(names[0], gates[..., : 3 * size]), 3, -1)
            new_c = forget * c + entry * copies.activate(names[1], gates[..., 3 * size :])
            new_h = output * copies.activate(names[2], new_c)
        elif step.op == "GRU":
            update, reset = np.split(copies.activate(names[0], gates[..., : 2 * size]), 2, -1)
            if step.attributes.get("linear_before_reset"):
                recalled = reset * fed[..., 2 * size :]
            else:
                kept = copies.narrowed(reset * h)
                recalled = copies.linear(kept, r[2 * size :], r_size[2 * size :], r_bias[2 * size :])
            new_h = (1 - update) * copies.activate(names[1], driven[:, t, :, 2 * size :] + recalled) + update * h
        else:
            new_h = copies.activate(names[0], gates)
        live = (t < lengths)[:, None]
        h, c, outputs[:, t] = np.where(live, new_h, h), np.where(live, new_c, c), np.where(live, new_h, 0.0)
    return [copies.bounded(runs) for runs in (outputs, h, c)]


def _recurrence(step: Step) -> tuple[Bounded, ...]:
    given = step.attributes
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        given.get("direction", "forward")
    ]
    count = len(_DEFAULT_ACTIVATIONS[step.op])
    names = given.get("activations") or _DEFAULT_ACTIVATIONS[step.op] * len(backward)
    unusual = any(given.get(name) for name in ("clip", "input_forget", "layout")) or step.optional(7) is not None
    if unusual or not _ACTIVATIONS.keys() >= set(names):
        raise NoRule
    directions = [_direction(step, i, flag, names[i * count :]) for i, flag in enumerate(backward)]
    return tuple(
        Bounded(np.stack([part.value for part in parts], -3), np.stack([part.radius for part in parts], -3))
        for parts in zip(*directions, strict=True)
    )


RULES: dict[str, Rule] = dict.fromkeys(_DEFAULT_ACTIVATIONS, _recurrence)
