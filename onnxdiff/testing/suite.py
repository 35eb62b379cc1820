"""Suite files. A `[[compare]]` or `[[check]]` table is one run of that command, and its keys are the options.

The keys and their types are read from the commands' flags, so that the two cannot drift apart.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from onnxdiff.cli.flags import flags_of
from onnxdiff.core.toml import problem_in, read_toml, unknown_key
from onnxdiff.errors import OnnxdiffError

_COMMANDS = ("compare", "check")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_INPUTS = {"input", "random-input", "each-input"}
_ONE_RUN_ONLY = {
    "name",
    "reference",
    "json",
    "junit",
    "markdown",
    "html",
    "reproducers",
    "save-onnx",
    "save-weights",
    "save-map",
    "patch",
}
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
    for key in content:
        if key in _keys(*_COMMANDS):
            raise _Mistake(f"{key} is outside of any table. Put it under [defaults], [[compare]] or [[check]]")
        if key not in ("defaults", *_COMMANDS):
            raise _Mistake(unknown_key(key, ("defaults", *_COMMANDS)))
    defaults = content.get("defaults", {})
    if not isinstance(defaults, dict):
        raise _Mistake("defaults must be one table. Write [defaults]")
    _check_table(defaults, _COMMANDS, "[defaults]")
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
    _check_table(table, (command,), where)
    # The inputs of a run replace the default ones whichever way each is given: they would otherwise add up.
    inherited = keys.keys() - (set() if _INPUTS.isdisjoint(table) else _INPUTS)
    options = {key: value for key, value in defaults.items() if key in inherited} | table
    positional = [flag.key for flag in flags_of(command) if flag.positional]
    if missing := [key for key in positional if key not in options]:
        raise _Mistake(f'in {where}, {missing[0]} is missing. Name a model, as in {missing[0]} = "net.py"')
    models = tuple(options.pop(key) for key in positional)
    return SuiteEntry(options.pop("name", " vs ".join(models)), command, models, options)


def _check_table(table: dict[str, Any], commands: tuple[str, ...], where: str) -> None:
    for key, value in table.items():
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        others = [command for command in _COMMANDS if key in _keys(command) and key not in _keys(*commands)]
        if key.replace("_", "-") == _UPDATE:
            problem = f"{key} would rewrite the reference in every run. Run pytest --onnxdiff-update-references instead"
        elif others:
            problem = f"{key} is a key of [[{others[0]}]] only"
        elif not all(map(str.strip, texts)):
            problem = f"{key} is empty. Fill it in, or leave it out"
        elif re.search(r"[\x00-\x1f]", "".join(texts)):
            problem = (
                f"{key} is {value!r}, with a control character. Write paths with /, since a backslash is an escape"
            )
        else:
            problem = problem_in({key: value}, _model(commands)) or ""
        if problem:
            raise _Mistake(f"in {where}, {problem}")


def _keys(*commands: str) -> dict[str, Any]:
    """Each key's type."""
    flags = (flag for name in commands for flag in flags_of(name) if flag.key not in (_UPDATE, "watch"))
    return {"name": str} | {flag.key: flag.kind for flag in flags}


@cache
def _model(commands: tuple[str, ...]) -> type[BaseModel]:
    def declared(key: str, kind: Any) -> tuple[Any, Any]:
        if kind == list[str]:
            return str | list[str], Field(None, alias=key, description="text in quotes, or a list of such")
        return kind if kind in _KINDS else str, Field(None, alias=key, description=_KINDS.get(kind))

    declarations: dict[str, Any] = {f"key_{key}": declared(key, kind) for key, kind in _keys(*commands).items()}
    return create_model("Table", __config__=ConfigDict(strict=True, extra="forbid"), **declarations)
