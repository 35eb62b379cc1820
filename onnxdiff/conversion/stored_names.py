"""Learn how B's weights are made of the tensors in the files that its library writes.

transformers stores a layer's experts apart, for one, and holds them in one tensor. The library is given numbered
elements to store, and the formulas are read off where the numbers land.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import prod

import numpy as np

from onnxdiff.conversion.applying import Shapes
from onnxdiff.conversion.formulas import NUMBER, Formula, entry
from onnxdiff.conversion.generalising import generalised
from onnxdiff.conversion.rearranging import SOURCE_BITS, spelled
from onnxdiff.conversion.weight_map import Rule
from onnxdiff.core.layout import Shape
from onnxdiff.sides.local import LocalSide


def stored_rules(side: LocalSide) -> list[Rule]:
    """Rules from the stored keys to the model's, for the weights that are not stored as they are held."""
    library = side.converter.library_model(side.model)
    if library is None:
        return []
    prefix, state, stored_keys = library.prefix, side.converter.state(side.model), library.stored_keys()
    held = {key: side.converter.traits(state[prefix + key]).shape for key in stored_keys}
    renamed = {own: key for own, key in stored_keys.items() if key}
    formulas = {prefix + own: entry(key) for own, key in renamed.items() if key != prefix + own}
    shapes = {key: held[own] for own, key in renamed.items()}
    # Numbers take more room than weights, so the library gets one layer at a time.
    layers: dict[tuple[str, ...], dict[str, Shape]] = defaultdict(dict)
    for key in (key for key in held if key not in renamed):
        layers[tuple(NUMBER.findall(key))][key] = held[key]
    for layer in layers.values():
        numbered = {key: _numbered(owner, shape) for owner, (key, shape) in enumerate(layer.items())}
        stored = library.as_stored(numbered)
        shapes |= {key: array.shape for key, array in stored.items()}
        formulas |= {prefix + key: formula for key, formula in _undone(layer, stored).items()}
    if not formulas:
        return []
    # What a checkpoint lacks is for the map's other rules to say, which know the tied and the unused keys.
    return [rule.model_copy(update={"at_least": 0}) for rule in generalised(formulas, shapes, [], [], []).rules]


def _numbered(owner: int, shape: Shape) -> np.ndarray:
    return np.arange(owner << SOURCE_BITS, (owner << SOURCE_BITS) + prod(shape)).reshape(shape)


def _undone(held: Shapes, stored: Mapping[str, np.ndarray]) -> dict[str, Formula]:
    """A weight that is not simply rearranged gets no formula, and `convert` then says that it is lacking."""
    sources = [(key, array.shape) for key, array in stored.items()]
    formulas = {}
    for owner, (key, shape) in enumerate(held.items()):
        numbers = np.full(prod(shape), -1)
        for source, array in enumerate(stored.values()):
            own = array >> SOURCE_BITS == owner
            numbers[array[own] - (owner << SOURCE_BITS)] = _numbered(source, array.shape)[own]
        if numbers.min() >= 0 and (formula := spelled(numbers.reshape(shape), sources)):
            formulas[key] = formula
    return formulas
