"""A model's arguments, with every tensor as a NumPy array."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from onnxdiff.errors import OnnxdiffError

_LARGE_BATCH = 1 << 19  # elements


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        """Apply `change` to everything inside the tuples, lists and dicts."""
        return Inputs(_map(self.args, change), _map(dict(self.kwargs), change))

    def map_arrays(self, change: Callable[[np.ndarray], Any]) -> "Inputs":
        return self.map(lambda leaf: change(leaf) if isinstance(leaf, np.ndarray) else leaf)

    def arrays(self) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        self.map_arrays(found.append)
        return found

    def with_arrays(self, arrays: Iterable[np.ndarray]) -> "Inputs":
        """These in place of `arrays()`."""
        remaining = iter(arrays)
        return self.map_arrays(lambda _: next(remaining))

    def first_sample(self) -> "Inputs | None":
        """Of one large batch of floats, such as images. With a mask or lengths, one would not speak for the rest."""
        arrays = self.arrays()
        if len(arrays) != 1 or arrays[0].dtype.kind != "f" or arrays[0].size < _LARGE_BATCH or len(arrays[0]) < 4:
            return None
        return self.map_arrays(lambda array: array[:1])

    def __str__(self) -> str:
        return ", ".join(f"{array.dtype.name} {list(array.shape)}" for array in self.arrays()) or "no tensor"


def plain(inputs: Inputs) -> Inputs:
    """The same values in C order and this machine's byte order. Refuses what cannot be compared."""
    arrays = inputs.arrays()
    for array in arrays:
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise OnnxdiffError(f"An input has the dtype {array.dtype}. Give arrays of numbers or booleans.")
    # A later input may well be empty, as an attention cache is at the first step.
    if arrays and arrays[0].size == 0:
        raise OnnxdiffError(f"The input is empty: its shape is {list(arrays[0].shape)}. Give at least one sample.")
    return inputs.map_arrays(lambda array: np.asarray(array, array.dtype.newbyteorder("="), order="C"))


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_map(item, change) for item in value))
    if type(value) in (tuple, list):
        return type(value)(_map(item, change) for item in value)
    return change(value)
