"""What a model's checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxdiff.core.capture import Capture
from onnxdiff.core.layout import Shape
from onnxdiff.core.operations import label
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.storage.checkpoints import write_checkpoint
from onnxdiff.storage.lazy import LazyTensor

STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Entry:
    keys: tuple[str, ...]
    """In the checkpoint. A tied tensor has several."""
    shape: Shape
    layer: str = ""
    """The kind of layer that holds it."""
    buffer: bool = False

    @property
    def trained(self) -> bool:
        """Whether training is known to change it. Any other buffer may be a table that the model works out."""
        return not self.buffer or self.keys[0].endswith(STATISTICS)


Entries = Mapping[str, Entry]
"""By the name of the value in a capture."""


def entries_of(side: Side, capture: Capture) -> Entries:
    if side.live:
        return side.perform(_entries, "listing the weights")
    stored = (x for x in capture.values.values() if x.kind == "parameter" and x.name not in capture.unsaved)
    return {value.name: Entry((value.name,), value.shape) for value in stored}


def write_safetensors(path: Path, side: LocalSide) -> None:
    tensors, converter = side.converter.parameters(side.model), side.converter
    state = {key: tensors[name] for name, each in _entries(side).items() for key in each.keys}
    arrays = {key: LazyTensor.of(converter.to_array(tensor)) for key, tensor in state.items()}
    write_checkpoint(path, arrays, converter.name)


def _entries(side: LocalSide) -> Entries:
    converter, model = side.converter, side.model
    unsaved, layers = converter.unsaved(model), converter.modules(model)
    keys: dict[int, list[str]] = {}
    for key, tensor in converter.state(model).items():
        keys.setdefault(id(tensor), []).append(key)
    buffers = {id(tensor) for tensor in converter.buffers(model)}
    return {
        name: Entry(
            tuple(keys.get(id(tensor), [name])),
            converter.traits(tensor).shape,
            label(type(layers.get(name.rpartition(".")[0])).__name__),
            id(tensor) in buffers,
        )
        for name, tensor in converter.parameters(model).items()
        if name not in unsaved
    }
