"""Walk and rebuild nested arguments and results: tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any


def leaves(tree: Any, path: str = "", _around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf in order with its dotted path, such as `1.boxes`. A lone leaf's path is empty."""
    children = _children(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children:
        if id(child) not in _around:
            yield from leaves(child, f"{path}.{key}" if path else str(key), (*_around, id(tree)))


def select(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    if not _is_container(tree.__class__):
        return [tree] if wanted(tree) else []
    return [leaf for _, leaf in leaves(tree) if wanted(leaf)]


def map_leaves(tree: Any, change: Callable[[Any], Any], whole: Callable[[Any], bool] | None = None) -> Any:
    """New containers of the same types around the changed leaves, which are visited in the order of `leaves`.

    `whole` tells the containers that are to count as leaves.
    """
    children = None if whole and whole(tree) else _children(tree)
    if children is None:
        return change(tree)
    changed = {key: map_leaves(child, change, whole) for key, child in children}
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(changed.values())
    if isinstance(tree, tuple | list):
        return type(tree)(changed.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return changed
    rebuilt = copy.copy(tree)
    for key, child in changed.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if not _is_container(tree.__class__):
        return None
    if isinstance(tree, tuple | list):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if isinstance(tree, Mapping):
        return list(tree.items())
    # A layer can be a dataclass too, and is no container.
    if callable(tree):
        return None
    return [(each.name, getattr(tree, each.name)) for each in dataclasses.fields(tree) if hasattr(tree, each.name)]


@lru_cache(maxsize=1024)
def _is_container(kind: type) -> bool:
    """A recorded call asks this dozens of times, and the tests are slow."""
    return issubclass(kind, tuple | list | Mapping) or dataclasses.is_dataclass(kind)
