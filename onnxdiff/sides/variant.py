"""A run of a model other than the one that the user asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.converter import Converter, Model, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves
from onnxdiff.recording.results import opened


@dataclass(frozen=True)
class Variant:
    inputs: Inputs
    train: bool = False
    layers: Sequence[str] = ()
    """These are called in place of the model. Each positional input is then the list of one layer's arguments."""


def call_layers(converter: Converter, names: Sequence[str], model: Model, *arguments: Any) -> list[Tensor]:
    """Each layer's first result. The frameworks differ in what else they return, such as the weights of attention."""
    layers, results = converter.modules(model), []
    for name, own in zip(names, arguments, strict=True):
        result = opened(layers[name](*own), converter.is_tensor)
        results.append(next(leaf for _, leaf in leaves(result) if converter.is_tensor(leaf)))
    return results
