"""Build a model from patched source text that is on no disk, and note where each of its layers is built.

The modules keep their own paths, so whatever they read beside them is still there.
"""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from operator import attrgetter
from pathlib import Path
from traceback import walk_stack
from typing import Any

from onnxdiff.core.converter import Converter, Model
from onnxdiff.core.files import library_folder
from onnxdiff.core.survey import Line, Parameters, Survey
from onnxdiff.recording.places import PLUMBING
from onnxdiff.sides.import_hook import compile_from

_BUILT_AT = "_onnxdiff_built_at"
_NAMESPACES = ("nn.functional", "nn", "", "Tensor")


def import_patched(patched: Mapping[str, bytes]) -> None:
    """From now on, a module whose real path is among these is made of that text."""
    compile_from(lambda path: patched.get(os.path.realpath(path)))


@contextmanager
def noting_lines(converter: Converter) -> Iterator[None]:
    """Inside, each new layer gets the lines that build it. They are an attribute, so that a copy has them too."""
    base: Any = converter.layer_class
    if base is None:
        yield
        return
    usual = base.__init__

    @wraps(usual)
    def build(layer: Any, *args: Any, **kwargs: Any) -> None:
        usual(layer, *args, **kwargs)
        frames = ((_own_file(frame.f_globals), line) for frame, line in walk_stack(sys._getframe()))
        vars(layer)[_BUILT_AT] = tuple((file, line) for file, line in frames if file)

    base.__init__ = build
    try:
        yield
    finally:
        base.__init__ = usual


def survey(converter: Converter, model: Model) -> Survey:
    files = (_own_file(getattr(module, "__dict__", {})) for module in list(sys.modules.values()))
    built_at: dict[str, tuple[Line, ...]] = {
        path: vars(layer).get(_BUILT_AT, ()) for path, layer in converter.modules(model).items()
    }
    return Survey(converter.name, frozenset(filter(None, files)), built_at, _public_names(converter.name))


def survey_of_side(side: Any) -> Survey:
    """A job for `Side.perform`."""
    return survey(side.converter, side.model)


def _own_file(module_globals: Mapping[str, Any]) -> str | None:
    file, package = module_globals.get("__file__"), str(module_globals.get("__package__")).partition(".")[0]
    if not isinstance(file, str) or package in PLUMBING or package.startswith("onnxdiff_"):
        return None
    return _unless_installed(file)


@cache
def _unless_installed(file: str) -> str | None:
    path = Path(os.path.realpath(file))
    installed = library_folder(path) or library_folder(file)
    if installed or path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib"))):
        return None
    return str(path) if path.suffix == ".py" and path.is_file() else None


@cache
def _public_names(framework: str) -> dict[str, Parameters | None]:
    names = {}
    for namespace in _NAMESPACES:
        try:
            owner = attrgetter(namespace)(sys.modules[framework]) if namespace else sys.modules[framework]
        except (AttributeError, KeyError):  # Another framework need not have it.
            continue
        for name in dir(owner):
            # A module's lazy attributes would import things, or warn.
            member = inspect.getattr_static(owner, name, None)
            if callable(member) and not name.startswith("_"):
                names[".".join(filter(None, [framework, namespace, name]))] = _parameters(member)
    return names


def _parameters(function: Any) -> Parameters | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if parameters and not named:
        return None
    plain = (bool, int, float, str, type(None))
    return {each.name: each.default if type(each.default) in plain else ... for each in named}
