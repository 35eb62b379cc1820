"""Take the gradient of every value of a recorded run."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.converter import Converter, Tensor
from onnxdiff.recording.store import TensorWriter


class GradientWatcher:
    """Collects what backward passes bring to the tensors that it is shown. Several passes add up."""

    def __init__(self, converter: Converter, path: Path) -> None:
        self._converter = converter
        self._store = TensorWriter(path)
        self._removers: list[tuple[str, Callable[[], object]]] = []
        self.gradients: Mapping[str, np.ndarray] = self._store.tensors
        self.failure: Exception | None = None
        """It is kept, since raising it would stop the user's backward pass."""

    def watch(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            if self._converter.traits(tensor).requires_grad:
                self._removers.append((name, self._converter.watch_gradient(tensor, partial(self._add, name))))

    def close(self, only: Container[str] | None = None) -> None:
        removers, self._removers = self._removers, []
        for name, remove in removers:
            if only is None or name in only:
                remove()
            else:
                self._removers.append((name, remove))

    def _add(self, name: str, gradient: Tensor) -> None:
        try:
            array = self._converter.to_array(gradient)
            self._store.add(name, np.asarray(array + self.gradients[name]) if name in self.gradients else array)
        except Exception as error:
            self.failure = error


def fitting(capture: Capture, gradients: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those of the capture's values, in their shapes."""
    return {
        name: gradients[name].reshape(value.shape)
        for name, value in capture.values.items()
        if name in gradients and gradients[name].size == value.size
    }
