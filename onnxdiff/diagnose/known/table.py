"""Read the table of known differences. `differences.toml` says what a row holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import tomlkit

Sign = Literal["argument", "formula", "in place", "kink", "statistics", "setting", "update"]


@dataclass(frozen=True)
class Rule:
    name: str
    sign: Sign
    calls: tuple[str, ...]
    why: str
    pair: Mapping[str, str]
    fixes: Mapping[str, str]
    argument: str = ""
    value: Any = None


@cache
def rules() -> Mapping[str, Rule]:
    rows = tomlkit.parse(files(__package__).joinpath("differences.toml").read_text(encoding="utf-8"))
    return {name: _rule(name, row) for name, row in rows.unwrap().items()}


def _rule(name: str, row: Mapping[str, Any]) -> Rule:
    pair = {framework: row.get(framework) or row["both"] for framework in ("paddle", "torch")}
    fixes = {framework: row[f"{framework}_fix"] for framework in pair if f"{framework}_fix" in row}
    calls = tuple(row["calls"].split())
    why = f"{row['why']} {row.get('holds', '')}".rstrip()
    return Rule(name, row["sign"], calls, why, pair, fixes, row.get("argument", ""), row.get("value"))
