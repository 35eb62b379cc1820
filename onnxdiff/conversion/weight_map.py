"""The map from the keys of B's checkpoint to those of A's, and its TOML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, ConfigDict, Field

from onnxdiff.core.toml import problem_in, read_toml
from onnxdiff.errors import OnnxdiffError

FORMAT = 1
_PREAMBLE = """\
# Use: onnxdiff convert CHECKPOINT --map THIS_FILE --output FILE
# Each rule makes the key `to` from the keys `from`, which its transform calls x, or x0, x1 and so on.
# {i} stands for any number. A rule applies wherever its keys are found with its shapes, and no layer may be skipped.
"""
_TABLES = {"rule": "rule", "stored": "stored rule"}
_KEYS = "a list of keys in quotes"


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, populate_by_name=True)

    to: str
    sources: list[str] = Field(alias="from", min_length=1, description=_KEYS)
    shapes: list[list[int]] | None = Field(None, description="a shape for each key of `from`, as in [[64, 32]]")
    transform: str = "x"
    first: dict[str, int] = Field({}, description="a whole number for each variable, as in {i = 1}")
    """Where a variable starts, if not at 0."""
    at_least: int | None = Field(None, ge=0, description="a whole number, from 0")
    """For a rule that some of the repeated layers lack: how often it must apply."""


class WeightMap(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, populate_by_name=True)

    format: int = Field(description="a whole number")
    framework: str | None = None
    """A's, which a safetensors file must name for some libraries to load it."""
    unused: list[str] = Field([], description=_KEYS)
    """Keys of B that A has no use for."""
    not_written: list[str] = Field([], description=_KEYS)
    """Keys of A that it computes itself, or that were ignored."""
    tied: list[list[str]] = Field([], description="lists of keys in quotes")
    """Names of one tensor of B, of which a checkpoint may hold any."""
    rules: list[Rule] = Field(alias="rule", min_length=1, description="tables, each headed [[rule]]")
    stored: list[Rule] = Field([], description="tables, each headed [[stored]]")
    """Rules that come first for a file of B's library: they make B's keys of those that the library writes."""


def read_map(path: Path) -> WeightMap:
    document = read_toml(path).unwrap()
    if isinstance(number := document.get("format"), int) and number != FORMAT:
        raise OnnxdiffError(f"{path} has format {number}, and this release reads format {FORMAT}. Upgrade onnxdiff.")
    for kind, title in _TABLES.items():
        rules = document.get(kind)
        for position, table in enumerate(rules if isinstance(rules, list) else (), 1):
            if isinstance(table, dict) and (problem := problem_in(table, Rule) or _problem_with_shapes(table)):
                raise OnnxdiffError(f"Cannot use {title} {position} of {path}: {problem}.")
    if problem := problem_in(document, WeightMap):
        raise OnnxdiffError(f"Cannot use the map {path}: {problem}.")
    return WeightMap.model_validate(document)


def map_text(weight_map: WeightMap) -> str:
    document = weight_map.model_dump(by_alias=True, exclude_defaults=True)
    for table in (document, *document["rule"], *document.get("stored", ())):
        table |= {key: _array(value) for key, value in table.items() if isinstance(value, list) and key not in _TABLES}
        if "first" in table:
            table["first"], starts = tomlkit.inline_table(), table["first"]
            table["first"].update(starts)
    return _PREAMBLE + tomlkit.dumps(document)


def _array(items: Sequence[Any]) -> Any:
    array = tomlkit.array()
    array.extend(items)
    return array.multiline(len(str(items)) > 100)


def _problem_with_shapes(table: dict[str, Any]) -> str | None:
    fits = "shapes" not in table or len(table["shapes"]) == len(table["from"])
    return None if fits else "shapes must hold one shape for each key of from"
