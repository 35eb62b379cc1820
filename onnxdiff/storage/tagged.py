"""Python arguments as strict JSON. What JSON lacks is an object whose key says what it is."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxdiff.storage import limits
from onnxdiff.storage.limits import Refused


class Unstored:
    """An argument that only a pickle could hold. It is no dataclass, since those count as containers."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name


def encode(item: Any, tensors: Mapping[str, str], path: str, depth: int = 0) -> Any:
    """`tensors` has the value names of the tensors in `item`, by their dotted paths."""

    def inner(key: object, child: Any) -> Any:
        return encode(child, tensors, f"{path}.{key}", depth + 1)

    if path in tensors:
        return {"tensor": tensors[path]}
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": str(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if depth < limits.NESTING:
        if type(item) in (list, tuple):
            children = [inner(*child) for child in enumerate(item)]
            return children if isinstance(item, list) else {"tuple": children}
        if isinstance(item, dict) and all(isinstance(key, str | int) for key in item):
            return {"dict": [[key, inner(key, child)] for key, child in item.items()]}
    return {"object": type(item).__name__}


def decode(item: Any, tensor: Callable[[str], Any], depth: int = 0) -> Any:
    limits.within(depth, limits.NESTING, "levels of nesting in an argument")
    match item:
        case list():
            return [decode(child, tensor, depth + 1) for child in item]
        case {"tuple": list(children)}:
            return tuple(decode(child, tensor, depth + 1) for child in children)
        case {"dict": list(pairs)} if all(map(_is_pair, pairs)):
            return {key: decode(child, tensor, depth + 1) for key, child in pairs}
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"tensor": str(name)}:
            return tensor(name)
        case {"object": str(name)}:
            return Unstored(name)
        case dict():
            raise Refused(f"an argument is an object with the keys {sorted(item)[:4]}, which means nothing")
    return item


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str | int)
