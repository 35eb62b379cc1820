"""Hold one loop's step against its optimizer's formula, where the other loop's gradients are no guide."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Update
from onnxdiff.reference import formats
from onnxdiff.verify.updates.comparison import storing_error, update_gap

_UNCOVERED = ("dampening", "maximize")


def formula_gap(update: Update, algorithm: str) -> tuple[str, float] | None:
    """The weight whose step is furthest from the formula's, and that gap. None where the formula is not known.

    The optimizer's state comes from the gradients of all earlier steps, so each of those must have been recorded.
    """
    steps = [update]
    while steps[0].previous:
        steps.insert(0, steps[0].previous)
    stated = [value for each in steps for meaning, (_, value) in each.settings.items() if meaning != "clipping"]
    if algorithm not in ("sgd", "adam", "adamw") or steps[0].earlier or any(each.groups is None for each in steps):
        return None
    if any(isinstance(x, str) for x in stated) or any(
        x in update.settings and update.settings[x][1] for x in _UNCOVERED
    ):
        return None
    if not update.settings.keys() >= {"learning_rate", *(() if algorithm == "sgd" else ("beta1", "beta2", "epsilon"))}:
        return None
    gaps = {}
    for name in update.gradients.keys() & update.weights.keys():
        *_, expected = _changes([each for each in steps if name in each.gradients], name, algorithm)
        new = update.weights[name]
        allowed = storing_error(real(new), formats.unit_of([new]))
        gaps[name] = update_gap(real(new) - real(update.before[name]), expected, allowed)
    return max(gaps.items(), key=lambda entry: entry[1], default=None)


def _changes(steps: list[Update], name: str, algorithm: str) -> Iterator[np.ndarray]:
    first = second = largest = np.zeros(())
    for count, step in enumerate(steps, 1):
        own: dict[str, Any] = {x: (step.groups or {}).get(x, {}).get(name, y) for x, (_, y) in step.settings.items()}
        gradient, decay = real(step.gradients[name]), own.get("weight_decay", 0) * real(step.before[name])
        if algorithm != "adamw":
            gradient, decay = gradient + decay, np.zeros(())
        if algorithm == "sgd":
            first = own.get("momentum", 0) * first + gradient
            direction = gradient + own["momentum"] * first if own.get("nesterov") else first
        else:
            first = own["beta1"] * first + (1 - own["beta1"]) * gradient
            second = own["beta2"] * second + (1 - own["beta2"]) * gradient**2
            largest = np.maximum(largest, second) if own.get("amsgrad") else second
            spread = np.sqrt(largest / (1 - own["beta2"] ** count)) + own["epsilon"]
            direction = first / (1 - own["beta1"] ** count) / np.where(spread > 0, spread, 1)
        yield -own["learning_rate"] * (direction + decay)
