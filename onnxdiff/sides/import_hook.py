"""Hooks into importing. One prepares a framework's converter the moment that the framework has been imported.

A model file may bind functions (`from paddle import concat`), so the converter's patches must be there first. Which
framework it uses is known only by running it, and importing the other one would cost seconds.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any


@contextmanager
def after_import(names: Collection[str], action: Callable[[str], None]) -> Iterator[None]:
    """Call `action` with each of these modules' names, before its first `import` statement returns."""
    finder = _Finder(set(names), action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def before_import(names: Collection[str], action: Callable[[str], None]) -> None:
    """From now on, call `action` with each of these names when its module is looked for."""

    def find_spec(name: str, *rest: Any) -> None:
        if name in names:
            action(name)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def compile_from(source_of: Callable[[str], bytes | None]) -> None:
    """From now on, a module is made of the text that this gives for its path, if any. No bytecode is stored for it."""
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        text = source_of(loader.path)
        return usual(loader, name) if text is None else loader.source_to_code(text, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


class _Finder:
    def __init__(self, names: set[str], action: Callable[[str], None]) -> None:
        self._names = names
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        self._names.remove(name)
        try:
            spec = find_spec(name)
        finally:
            self._names.add(name)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            self._action(name)

        loader.exec_module = execute_then_act
