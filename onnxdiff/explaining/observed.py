"""Pair the observed arrays with the model's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import output_name
from onnxdiff.errors import OnnxdiffError


@dataclass(frozen=True)
class ObservedOutputs:
    arrays: Mapping[str, np.ndarray]
    """By the output's path, in the output's shape."""
    spare: tuple[str, ...]
    """The keys that are no output."""


def pair_observed(capture: Capture, observed: Mapping[str, np.ndarray]) -> ObservedOutputs:
    """By name, then by a shape that only one has, then by position. Axes of length 1 do not count."""
    shapes = {path: capture.values[name].shape for path, name in capture.outputs.items()}
    keys = {path: key for path in shapes for key in observed if key in (path, output_name(path), f"arr_{path}")}
    for path in [path for path in shapes if path not in keys]:
        rivals = [other for other in shapes if other not in keys and _alike(shapes[other], shapes[path])]
        free = [key for key in observed if key not in keys.values() and _alike(observed[key].shape, shapes[path])]
        if len(free) == len(rivals):
            keys[path] = free[0]
        elif free:
            raise OnnxdiffError(
                f"The observed {', '.join(free)} could be the model's {', '.join(map(output_name, rivals))}. "
                "Save the outputs in an .npz file under those names."
            )
    if not keys or not all(_alike(observed[key].shape, shapes[path]) for path, key in keys.items()):
        found = ", ".join(str(list(array.shape)) for array in observed.values())
        wanted = ", ".join(f"{output_name(path)} {list(shape)}" for path, shape in shapes.items())
        raise OnnxdiffError(
            f"The observed output has the shape {found}, and the model gives {wanted}. "
            "Give the input that the output was recorded for."
        )
    arrays = {path: observed[keys[path]].reshape(shapes[path]) for path in shapes if path in keys}
    if not any(array.size for array in arrays.values()):
        raise OnnxdiffError("The observed output is empty. Record it for an input that gives some values.")
    return ObservedOutputs(arrays, tuple(key for key in observed if key not in keys.values()))


def _alike(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return [n for n in a if n != 1] == [n for n in b if n != 1]
