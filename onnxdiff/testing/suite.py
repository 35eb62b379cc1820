"""Suite files. A `[[compare]]` or `[[check]]` table is one run of that command, and its keys are the options.

The keys and their types are read from the commands themselves, so that the two cannot drift apart.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.main import get_group

from onnxdiff.cli import app
from onnxdiff.cli.check import check
from onnxdiff.cli.compare import compare
from onnxdiff.commands.acceptance.toml_text import read_toml, unknown_key
from onnxdiff.errors import OnnxdiffError

_COMMANDS: dict[str, Callable[..., None]] = {"compare": compare, "check": check}
_INPUTS = {"input", "random-input", "each-input"}
_ONE_RUN_ONLY = {"name", "reference", "json", "junit", "markdown", "html", "reproducers", "save-onnx", "save-weights"}
"""As defaults, these would have the runs overwrite each other's files."""
_UPDATE = "update-reference"


@dataclass(frozen=True)
class SuiteEntry:
    name: str
    command: str
    models: tuple[str, ...]
    options: Mapping[str, Any]

    def arguments(self, *, update_reference: bool = False) -> list[str]:
        """The command line, for the suite's folder as the working directory."""
        words = []
        for key, value in {**self.options, _UPDATE: update_reference and "reference" in self.options}.items():
            if isinstance(value, bool):
                words += [f"--{key}"] if value else []
            else:
                words += [f"--{key}={item}" for item in (value if isinstance(value, list) else [value])]
        return [self.command, *(f"./{model}" if model.startswith("-") else model for model in self.models), *words]


@dataclass(frozen=True)
class _Key:
    types: tuple[type, ...] = (str,)
    wanted: str = "text in quotes"
    repeatable: bool = False
    positional: bool = False


_KINDS: dict[type, _Key] = {
    bool: _Key((bool,), "true or false"),
    int: _Key((int,), "a whole number"),
    float: _Key((int, float), "a number"),
    str: _Key(),
}


class _Mistake(Exception):
    pass


def read_suite(path: Path) -> tuple[SuiteEntry, ...]:
    """The comparisons and then the checks, each in the file's order."""
    try:
        runs = tuple(_runs(read_toml(path).unwrap()))
    except _Mistake as mistake:
        raise OnnxdiffError(f"{path}: {mistake}.") from None
    if not runs:
        raise OnnxdiffError(f"{path} lists nothing to run. Add a [[compare]] or a [[check]] table.")
    return runs


def _runs(content: dict[str, Any]) -> Iterator[SuiteEntry]:
    either = _keys("compare") | _keys("check")
    for key in content:
        if key in either:
            raise _Mistake(f"{key} is outside of any table. Put it under [defaults], [[compare]] or [[check]]")
        if key not in ("defaults", *_COMMANDS):
            raise _Mistake(unknown_key(key, ("defaults", *_COMMANDS)))
    defaults = content.get("defaults", {})
    if not isinstance(defaults, dict):
        raise _Mistake("defaults must be one table. Write [defaults]")
    _check_table(defaults, either, "[defaults]")
    if shared := sorted(_ONE_RUN_ONLY & defaults.keys()):
        raise _Mistake(f"in [defaults], {shared[0]} would be shared by all runs. Give each its own")
    names = set()
    for command in _COMMANDS:
        tables = content.get(command, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise _Mistake(f"{command} must be a list of tables. Write [[{command}]], in double brackets")
        for number, table in enumerate(tables, 1):
            run = _run(command, table, defaults, f"[[{command}]] number {number}")
            if run.name in names:
                raise _Mistake(f"two runs are called {run.name}. Give each its own name")
            names.add(run.name)
            yield run


def _run(command: str, table: dict[str, Any], defaults: dict[str, Any], where: str) -> SuiteEntry:
    keys = _keys(command)
    _check_table(table, keys, where)
    # The inputs of a run replace the default ones whichever way each is given: they would otherwise add up.
    inherited = keys.keys() - (set() if _INPUTS.isdisjoint(table) else _INPUTS)
    options = {key: value for key, value in defaults.items() if key in inherited} | table
    positional = [key for key in keys if keys[key].positional]
    if missing := [key for key in positional if key not in options]:
        raise _Mistake(f'in {where}, {missing[0]} is missing. Name a model, as in {missing[0]} = "net.py"')
    models = tuple(options.pop(key) for key in positional)
    return SuiteEntry(options.pop("name", " vs ".join(models)), command, models, options)


def _check_table(table: dict[str, Any], keys: Mapping[str, _Key], where: str) -> None:
    for key, value in table.items():
        if problem := _problem(key, value, keys):
            raise _Mistake(f"in {where}, {problem}")


def _problem(key: str, value: Any, keys: Mapping[str, _Key]) -> str | None:
    if key.replace("_", "-") == _UPDATE:
        return f"{key} would rewrite the reference in every run. Run pytest --onnxdiff-update-references instead"
    if key not in keys:
        other = [command for command in _COMMANDS if key in _keys(command)]
        return f"{key} is a key of [[{other[0]}]] only" if other else unknown_key(key, keys)
    for item in value if keys[key].repeatable and isinstance(value, list) else [value]:
        if type(item) not in keys[key].types:
            return f"{key} is {value!r}, and must be {keys[key].wanted}{', or a list of such' * keys[key].repeatable}"
        if isinstance(item, str) and not item.strip():
            return f"{key} is empty. Fill it in, or leave it out"
        if isinstance(item, str) and re.search(r"[\x00-\x1f]", item):
            return f"{key} is {value!r}, with a control character. Write paths with /, since a backslash is an escape"
    return None


@cache
def _keys(command: str) -> dict[str, _Key]:
    keys = {"name": _Key()}
    hints = get_type_hints(_COMMANDS[command])
    for parameter in get_group(app).commands[command].params:
        option, hint = parameter.opts[0], hints[str(parameter.name)]
        kind = next((kind for kind in _KINDS if kind in (hint, *get_args(hint))), str)
        key = replace(_KINDS[kind], repeatable=parameter.multiple, positional=not option.startswith("--"))
        keys[option.removeprefix("--")] = key
    keys.pop(_UPDATE, None)
    return keys
