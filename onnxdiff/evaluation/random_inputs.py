"""Draw seeded inputs and upstream gradients."""

from collections.abc import Iterable
from math import prod

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.mode import LOSS


def well_conditioned_inputs(capture: Capture, call: Call) -> list[np.ndarray]:
    """The call's inputs with the floats redrawn. Parameters, integers and booleans are kept."""
    random = np.random.default_rng(0)
    arrays = {name: np.asarray(capture.tensors[name]) for name in call.inputs}
    for name, array in arrays.items():
        # A lone number beside a tensor is a setting, such as a limit or an exponent.
        setting = array.size == 1 and any(other.size > 1 for other in arrays.values())
        if is_float(array.dtype) and capture.values[name].kind != "parameter" and not setting:
            arrays[name] = np.asarray(_redrawn(array, random)).astype(array.dtype)
    return [arrays[name] for name in call.inputs]


def _redrawn(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Standard normal, except that what could be a probability or a variance stays a valid one."""
    with np.errstate(invalid="ignore"):
        if (array < 0).any():
            return random.standard_normal(array.shape)
        if (array <= 1).all():
            return random.uniform(0.02, 0.98, array.shape)
    return 0.02 + np.abs(random.standard_normal(array.shape))


_PERIOD = 100_003  # Drawing is slow, so a large tensor repeats its numbers. A prime period fits no axis.


def seeded(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """A dense upstream gradient. The real one can be zero or sparse, and would then hide a fault."""
    size = prod(shape)
    drawn = np.random.default_rng(seed).standard_normal(min(size, _PERIOD), np.float32)
    return np.tile(drawn, size // _PERIOD + 1)[:size].reshape(shape)


def upstream_gradients(capture: Capture, paths: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """By the outputs' paths: one for a loss, or else seeded numbers that keep the objective at an output's size."""
    values = {path: capture.values[capture.outputs[path]] for path in paths or capture.outputs}
    if LOSS in values:
        return {LOSS: np.ones(values[LOSS].shape, np.float32)}
    # Stored series were trained with these very numbers, so they must not change.
    return {
        path: np.asarray(np.random.default_rng(seed).standard_normal(value.shape) / np.sqrt(value.size), np.float32)
        for seed, (path, value) in enumerate(values.items())
        if is_float(value.dtype) and value.size
    }
