"""Open up a model's result, so that all it holds can be compared: tensors in any object, numbers and text."""

from collections import deque
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from onnxdiff.core.capture import Remark
from onnxdiff.core.converter import Converter
from onnxdiff.core.mode import OBJECT, output_name
from onnxdiff.core.nested import leaves, map_leaves

_DEPTH = 6


class Plain:
    """A plain value that is compared as it is, and not as a tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value


def opened(result: Any, is_tensor: Callable[[Any], bool], _around: tuple[int, ...] = ()) -> Any:
    """The result with each object replaced by a dict of its attributes. What cannot be opened stays."""

    def open_one(leaf: Any) -> Any:
        if leaf is None or is_tensor(leaf) or isinstance(leaf, np.ndarray) or _is_numbers(leaf):
            return Plain(leaf.tolist()) if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "U" else leaf
        if isinstance(leaf, deque | range | KeysView | ValuesView | ItemsView):
            return opened(list(leaf), is_tensor, _around)
        if isinstance(leaf, Enum | bytes | set | frozenset):
            return Plain(
                leaf.name
                if isinstance(leaf, Enum)
                else repr(leaf if isinstance(leaf, bytes) else sorted(map(repr, leaf)))
            )
        if isinstance(leaf, str | int | float | np.generic):
            # An object's numbers are as a rule its bookkeeping, which the other side need not have.
            as_it_is = isinstance(leaf, str) or _around
            return Plain(leaf.item() if isinstance(leaf, np.generic) else leaf) if as_it_is else leaf
        if hasattr(leaf, "__array_interface__"):
            return np.asarray(leaf)
        slots = [name for kind in type(leaf).__mro__ for name in getattr(kind, "__slots__", ())]
        closed = callable(leaf) or isinstance(leaf, ModuleType) or not (slots or hasattr(leaf, "__dict__"))
        if closed or id(leaf) in _around or len(_around) >= _DEPTH:
            return None if (_around and closed) or id(leaf) in _around else leaf
        held = {name: getattr(leaf, name, None) for name in slots if not name.startswith("__")} | getattr(
            leaf, "__dict__", {}
        )
        kept = {name: each for name, each in held.items() if not (name.startswith("_") and _is_small(each, is_tensor))}
        return {**opened(kept, is_tensor, (*_around, id(leaf))), OBJECT: Plain(None)}

    return map_leaves(result, open_one, whole=_is_numbers)


def with_tensors(result: Any, converter: Converter, device: str) -> Any:
    """An opened result with its arrays and numbers made tensors, so that they are compared too."""

    def as_tensor(leaf: Any) -> Any:
        numeric = (
            isinstance(leaf, np.ndarray | np.generic | int | float | list) and np.asarray(leaf).dtype.kind in "biufc"
        )
        return converter.to_tensor(np.asarray(leaf), device) if numeric else leaf

    return map_leaves(result, as_tensor, whole=_is_numbers)


def literals_in(result: Any) -> dict[str, Any]:
    return {path: leaf.value for path, leaf in leaves(result) if isinstance(leaf, Plain)}


def closed_objects(result: Any, is_tensor: Callable[[Any], bool]) -> list[Remark]:
    return [
        Remark(
            f"The {type(leaf).__name__} in {output_name(path)} could not be compared. "
            "Return what it holds in a tuple or a dict.",
            hides_results=True,
        )
        for path, leaf in leaves(result)
        if not (leaf is None or isinstance(leaf, Plain) or is_tensor(leaf))
    ]


def _is_small(item: Any, is_tensor: Callable[[Any], bool]) -> bool:
    """Whether it is a single value or a shape, such as the private counters of a cache."""
    if isinstance(item, tuple):
        return all(isinstance(each, int) for each in item)
    return isinstance(item, str | int | float) or (is_tensor(item) and not item.shape)


def _is_numbers(item: Any) -> bool:
    """Whether it is a list as `tolist()` makes one."""
    if type(item) is not list or not item:
        return False
    if all(isinstance(each, int | float) for each in item):
        return True
    return all(map(_is_numbers, item)) and len({np.shape(each) for each in item}) == 1
