"""Leave a large model's weights where they are, and copy one only before the run writes to it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np

from onnxdiff.core.converter import Converter, Model, Tensor, Traits
from onnxdiff.core.views import digest
from onnxdiff.recording.store import StoredTensors, TensorWriter

MOST_COPIED = 128 << 20
"""Up to this many bytes all weights are copied. A copy also outlives a crash, and a write that nobody announced."""
SMALLEST_LEFT = 256 << 10


def large_weights(converter: Converter, model: Model) -> dict[str, Tensor]:
    """Those that are worth leaving in place. A buffer is there to be written to."""
    if not converter.holds_large_weights:
        return {}
    tensors = converter.parameters(model)
    sizes = {name: size_in_bytes(converter.traits(tensor)) for name, tensor in tensors.items()}
    if sum(sizes.values()) <= MOST_COPIED:
        return {}
    buffers = set(map(id, converter.buffers(model)))
    return {name: x for name, x in tensors.items() if sizes[name] >= SMALLEST_LEFT and id(x) not in buffers}


class InPlace:
    """The weights that a store refers to, and the views of them that a run makes."""

    def __init__(
        self,
        converter: Converter,
        store: TensorWriter,
        weights: Mapping[str, Tensor],
        recorded: StoredTensors | None = None,
    ) -> None:
        """`recorded` has the digests of the weights that it holds in place too."""
        self._converter, self._store = converter, store
        self._by_storage: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in weights.items():
            self._hold(name, tensor)
        self._digests = {
            name: (recorded if recorded and name in recorded.held else store.tensors).view(name).computed(digest)
            for name in weights
        }

    def store(self, name: str, tensor: Tensor) -> None:
        """A new value of the run, which needs no copy if it is a large view of such a weight."""
        traits = self._converter.traits(tensor) if self._by_storage else None
        if traits and (traits.device, traits.storage) in self._by_storage and size_in_bytes(traits) >= SMALLEST_LEFT:
            self._hold(name, tensor)
        else:
            self._store.add(name, self._converter.to_array(tensor))

    def copy_before_writing(self, tensor: Tensor) -> None:
        traits = self._converter.traits(tensor)
        for name, held in self._by_storage.pop((traits.device, traits.storage), {}).items():
            self._store.add(name, self._converter.to_array(held))

    def changed(self) -> list[str]:
        """The weights that were written to unannounced. Their old values are lost, and the new ones are copied."""
        held = {name: x for each in self._by_storage.values() for name, x in each.items() if name in self._digests}
        names = [name for name, x in held.items() if digest(self._converter.to_array(x)) != self._digests[name]]
        for key in [key for key, each in self._by_storage.items() if not each.keys().isdisjoint(names)]:
            for name, tensor in self._by_storage.pop(key).items():
                self._store.add(name, self._converter.to_array(tensor))
        return names

    def _hold(self, name: str, tensor: Tensor) -> None:
        traits = self._converter.traits(tensor)
        self._by_storage[traits.device, traits.storage][name] = tensor
        self._store.hold(name, traits.shape, traits.dtype, partial(self._converter.to_array, tensor))


def size_in_bytes(traits: Traits) -> int:
    return prod(traits.shape) * np.dtype(traits.dtype).itemsize
