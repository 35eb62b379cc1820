"""Seeded values for every experiment: other inputs and weights, upstream gradients, and noise on given values."""

from collections.abc import Iterable
from math import prod

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float, real
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.mode import LOSS

FILL = -1e3
"""Attention scores below this are masked."""
_FAINT_GAIN = 0.01  # A layer scale starts far below, and hides its block as a zero would.
_LEAST_FILL = 1e4  # BERT's. Other models fill with 1e9, the lowest float or infinity.


def is_mask(array: np.ndarray) -> bool:
    """Of zeros and ones, or of a few huge fill values beside ordinary ones. Large data, such as raw audio, is none."""
    if not array.any():
        return False
    if np.isin(array, (0, 1)).all():
        return True
    if not is_float(array.dtype):
        return False
    values = real(array)
    huge = ~(np.abs(values) < _LEAST_FILL * 0.99)  # bfloat16 rounds 1e4 down.
    if not huge.any():
        return False
    # A fill stands far above all else, where data passes through every size on its way up.
    return bool(np.abs(values[~huge]).max(initial=0) < -FILL / 4 and _few_sizes(values[huge]))


def _few_sizes(fills: np.ndarray) -> bool:
    """A mask may be the sum of a causal and a padding one, and may have scores added to it."""
    with np.errstate(all="ignore"):
        return len(np.unique(np.round(np.log2(np.abs(fills[np.isfinite(fills)])) * 8))) <= 4


def redrawn(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Other values of the same kind and range. Masks, positions and lengths stay as they are."""
    if is_mask(array):
        return array
    first, second = (random.permutation(array.ravel()).reshape(array.shape) for _ in range(2))
    if not is_float(array.dtype):
        steps = np.diff(real(np.atleast_1d(array)))
        return array if (steps >= 0).all() or (steps <= 0).all() else first
    if is_constant(array):
        moves = array.size > 1 or not array.any()  # A single number is as a rule a setting, but a zero hides much.
        return np.asarray(real(array) + random.uniform(0, 0.5, array.shape) * moves).astype(array.dtype)
    whole = (array == np.rint(array)).all()
    return first if whole else np.asarray(0.75 * real(first) + 0.25 * real(second)).astype(array.dtype)


def around(constant: np.ndarray, random: np.random.Generator, *, positive: bool = False) -> np.ndarray:
    """Values like trained ones for a weight that still holds one number."""
    first = float(constant.flat[0])
    offsets = random.uniform(0.0 if positive else -0.5, 0.5, constant.shape)
    return np.asarray(first + offsets * (abs(first) if abs(first) > _FAINT_GAIN else 1)).astype(constant.dtype)


def perturbed(array: np.ndarray, reach: np.ndarray | float, seed: int) -> np.ndarray:
    """The array with normal noise of this size, in its own dtype."""
    with np.errstate(all="ignore"):
        return np.asarray(real(array) + reach * seeded(seed, array.shape)).astype(array.dtype)


def well_conditioned_inputs(capture: Capture, call: Call) -> list[np.ndarray]:
    """The call's inputs with the floats redrawn. Parameters, integers and booleans are kept."""
    random = np.random.default_rng(0)
    arrays = {name: np.asarray(capture.tensors[name]) for name in call.inputs}
    for name, array in arrays.items():
        # A lone number beside a tensor is a setting, such as a limit or an exponent.
        setting = array.size == 1 and any(other.size > 1 for other in arrays.values())
        if is_float(array.dtype) and capture.values[name].kind != "parameter" and not setting:
            arrays[name] = np.asarray(_ordinary(array, random)).astype(array.dtype)
    return [arrays[name] for name in call.inputs]


def _ordinary(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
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
