"""Find converters through the `onnxdiff.converters` entry points, each named as its framework is imported."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.metadata import EntryPoints, entry_points

from onnxdiff.core.converter import Converter, Model
from onnxdiff.core.framework import Framework
from onnxdiff.errors import OnnxdiffError

_GROUP = "onnxdiff.converters"


def installed(group: str) -> EntryPoints:
    return _scan(tuple(sys.path))(group)


@lru_cache(maxsize=1)
def _scan(search_path: tuple[str, ...]) -> Callable[[str], EntryPoints]:
    """A scan reads a file of every installed package, so it is repeated only for another search path."""
    found = entry_points()
    return cache(lambda group: found.select(group=group))


def converter_names() -> tuple[str, ...]:
    return tuple(sorted(installed(_GROUP).names))


def load_converter(name: str) -> Converter:
    """Import a framework's converter, and with it the framework."""
    if name not in converter_names():
        raise OnnxdiffError(f"There is no converter for {name!r}. There are: {', '.join(converter_names())}.")
    try:
        return installed(_GROUP)[name].load()
    except ModuleNotFoundError as error:
        raise not_installed(error.name or name, name) from error


def converter_for(model: Model) -> Converter:
    """The converter of a live model. No framework is imported: the model's own is loaded already."""
    for name in converter_names():
        if sys.modules.get(name) is not None and (converter := load_converter(name)).is_model(model):
            return converter.as_in_this_thread()
    raise OnnxdiffError(
        f"An object of type {type(model).__name__} is not a model of {' or '.join(converter_names())}. "
        "Pass an instance of the framework's layer class."
    )


def not_installed(package: str, framework: str) -> OnnxdiffError:
    return OnnxdiffError(
        f"{package} is not installed, and {framework} models need it. "
        f"In a clone of onnxdiff, run: pip install '.[{framework}]'"
    )


@cache
def frameworks() -> dict[str, Framework]:
    """The descriptions in the `onnxdiff.frameworks` entry points. Loading one imports no framework."""
    return {entry.name: entry.load() for entry in installed("onnxdiff.frameworks")}


def framework_named(name: str) -> Framework:
    return frameworks().get(name) or Framework(name, name)
