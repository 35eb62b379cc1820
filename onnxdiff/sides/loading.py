"""Run a model file and build its model. This changes `sys.path` and `sys.argv` for good, so only workers do it."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxdiff.core.converter import Converter, Model, Served
from onnxdiff.core.mode import Recipe
from onnxdiff.core.registry import converter_names, installed, load_converter, not_installed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.failures import missing_kernel, user_error
from onnxdiff.sides.import_hook import after_import
from onnxdiff.sides.literals import parse_call, run_call
from onnxdiff.sides.names import ARCHIVES, ModelSource
from onnxdiff.sides.packages import overwritten_packages
from onnxdiff.sides.patched import import_patched, noting_lines
from onnxdiff.sides.script import served_session


def load_with_recipe(
    source: ModelSource, device: str | None, held: ExitStack, on_framework: Callable[[], None], folder: Path
) -> tuple[Converter | Served, Model, Recipe]:
    """The model, what its file offers, and its converter, whose `prepare()` is entered on `held`.

    A session or a predictor comes with its `Served` in the converter's place.

    `on_framework` is called as soon as a framework has been imported. `device` is by then its default one, since
    Paddle would else build every model on the first GPU.
    """
    converters: dict[str, Converter] = {}
    building = ExitStack()
    if source.patched:
        import_patched(source.patched)

    def prepare(framework: str) -> None:
        if framework not in converters:
            converters[framework] = load_converter(framework)
            held.enter_context(converters[framework].prepare())
            held.enter_context(converters[framework].noting_predictors())
            if source.patched is not None:
                building.enter_context(noting_lines(converters[framework]))
            on_framework()
            if device:
                # The file may import a framework that its model is not of. Running the model refuses a missing device.
                with suppress(Exception):
                    held.enter_context(converters[framework].default_device(device))

    sys.argv = [str(source.file or source.module)]
    try:
        if source.file is not None and source.file.suffix != ".py":
            load_archive = installed(ARCHIVES)[source.file.suffix[1:].lower()].load()
            for framework in sys.modules.keys() & converter_names():
                prepare(framework)
            module, model = ModuleType(source.file.stem), load_archive(source.file)
        else:
            with building, after_import(converter_names(), prepare):
                module = _import(source)
                model = _build(module, source, list(converters.values()))
    except OnnxdiffError:
        raise
    except (Exception, SystemExit) as error:
        raise user_error("The model could not be loaded", error, _advice(error)) from error
    recipe = Recipe(*(_offered(module, x) for x in ("loss", "optimizer", "call_model")))
    for converter in converters.values():
        if converter.is_model(model):
            return converter, model, recipe
    for served in filter(None, (served_session(model, folder), *(x.served(model) for x in converters.values()))):
        return served, model, recipe
    maker = (source.member or "build").partition("(")[0]
    raise OnnxdiffError(
        f"{maker}() returned {'None' if model is None else f'a {type(model).__name__}'}, "
        f"which is not a {' or '.join(converter_names())} model. Return the model itself."
    )


def _offered(module: ModuleType, name: str) -> Any:
    """`from paddle import optimizer` gives the name to a module, which is no offer."""
    member = getattr(module, name, None)
    return member if callable(member) else None


def _import(source: ModelSource) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    if source.file is None:
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(str(source.module))
    file = source.file.resolve()
    sys.path.insert(0, str(file.parent))
    packages = list(takewhile(_is_package, file.parents))
    if packages and file.stem.isidentifier():
        sys.path.insert(0, str(packages[-1].parent))
        dotted = ".".join([*(package.name for package in reversed(packages)), file.stem])
        return importlib.import_module(dotted.removesuffix(".__init__"))
    name = f"{file.stem}_" if file.stem in sys.modules else file.stem
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_package(folder: Path) -> bool:
    """A folder named like a framework or a loaded module cannot be imported under that name."""
    taken = folder.name in sys.modules or folder.name in converter_names()
    return (folder / "__init__.py").is_file() and folder.name.isidentifier() and not taken


def _build(module: ModuleType, source: ModelSource, converters: list[Converter]) -> Any:
    name = source.member or ("build" if hasattr(module, "build") else _only_class(module, source, converters))
    if "(" in name:
        return run_call(parse_call(name), module)
    if not hasattr(module, name):
        offered = ", ".join(_model_classes(module, converters)) or "none"
        raise OnnxdiffError(f"There is no {name} in that file. Its model classes are: {offered}.")
    maker = getattr(module, name)
    if any(converter.is_model(maker) for converter in converters):
        return maker
    try:
        inspect.signature(maker).bind()
    except TypeError as error:
        advice = f"Give the arguments in its name, as in ':{name}(10)', or add a build() that returns the model."
        raise OnnxdiffError(f"Cannot call {name}(): {error}. {advice}") from error
    return maker()


def _only_class(module: ModuleType, source: ModelSource, converters: list[Converter]) -> str:
    classes = _model_classes(module, converters)
    if not classes:
        raise OnnxdiffError("The file has no build() and no model class. Add a build() that returns the model.")
    if len(classes) > 1:
        raise OnnxdiffError(
            f"The file has no build(), and several model classes: {', '.join(classes)}. "
            f"Pick one, as in {source.name}:{classes[-1]}, or add a build() that returns the model."
        )
    return classes[0]


def _model_classes(module: ModuleType, converters: list[Converter]) -> list[str]:
    """The model classes that the module or its submodules define, each under one name."""
    classes = {
        member: name
        for name, member in vars(module).items()
        if isinstance(member, type) and f"{member.__module__}.".startswith(f"{module.__name__}.")
    }
    return [name for member, name in classes.items() if _makes_models(member, converters)]


def _makes_models(candidate: type, converters: list[Converter]) -> bool:
    try:
        blank: object = object.__new__(candidate)
    except TypeError:  # abstract, or built on a type from C
        return False
    return any(converter.is_model(blank) for converter in converters)


def _advice(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return 'The file is imported with no arguments. Move its script part under `if __name__ == "__main__":`.'
    if isinstance(error, ModuleNotFoundError) and error.name in converter_names():
        return str(not_installed(error.name, error.name))
    if isinstance(error, ModuleNotFoundError):
        return f"Check the module's name, and that it is installed for {sys.executable} or lies beside the model file."
    if ".so" in str(error) and (mixed := overwritten_packages()):
        return mixed
    return missing_kernel(error) or "Fix the model file, so that importing it and building the model work."
