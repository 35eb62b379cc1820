"""For `--watch`: a new worker imports its framework while the user is still editing.

An edited model never runs where an earlier version did, whose patches, seeds and modules would stay. The framework is
hidden until the model's code imports it, so that code meets what it would meet in any other worker.
"""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from onnxdiff.core.registry import load_converter
from onnxdiff.sides.activity import OUTDATED

Changes = Mapping[str, str | None]
"""To the environment's variables. None removes one."""


def changes_from(before: Mapping[str, str]) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in {*before, *os.environ} if before.get(name) != os.environ.get(name)}


def _apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class HeadStart:
    """A finder and a loader, for the one import that brings the framework back."""

    def __init__(self, framework: str, expected: Changes) -> None:
        """`expected` is what the model's code is likely to do to the environment before it imports the framework."""
        original, earlier = dict(os.environ), set(sys.modules)
        _apply(expected)
        self._environment = dict(os.environ)
        load_converter(framework)
        self._search_path = list(sys.path)  # With what the import has added, as setuptools does for Paddle.
        self._own_changes = changes_from(self._environment)
        _apply({name: original.get(name) for name in changes_from(original)})
        self._packages = {name.partition(".")[0] for name in sys.modules.keys() - earlier} - earlier
        self._hidden = {x: sys.modules.pop(x) for x in list(sys.modules) if x.partition(".")[0] == framework}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name].__spec__)
        assert spec is not None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Ends the process if an import now would give something else. The parent then starts an ordinary worker."""
        if changes_from(self._environment) or self._is_shadowed():
            os._exit(OUTDATED)
        sys.modules.update(self._hidden)
        self._hidden = {}
        _apply(self._own_changes)

    def _is_shadowed(self) -> bool:
        added = [entry for entry in sys.path if entry not in self._search_path]
        found = (PathFinder.find_spec(name, added) for name in self._packages)
        return any(spec and spec.origin for spec in found)
