"""Inputs on which no kernel has an excuse."""

import numpy as np

from onnxdiff.core.capture import Call, Capture
from onnxdiff.reference.formats import is_float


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
