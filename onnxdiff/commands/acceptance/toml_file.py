"""The file of accepted differences: one `[[accepted]]` table for each."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import tomlkit

from onnxdiff.commands.acceptance.entries import Entry, claims, place_of, size_of
from onnxdiff.commands.acceptance.toml_text import read_toml, unknown_key
from onnxdiff.core.report import Cause, Finding, Phase, Report
from onnxdiff.errors import OnnxdiffError

_HEAD = "# Differences that onnxdiff reports as notes. size is the error as a multiple of what rounding explains.\n"
_CHOICES = {"cause": get_args(Cause), "phase": get_args(Phase)}


def read_entries(path: Path) -> tuple[Entry, ...]:
    if not path.exists():
        raise OnnxdiffError(f"{path} does not exist. Write it with: onnxdiff accept report.json --output {path}")
    return _entries(read_toml(path), path)


def extended(path: Path, report: Report, reason: str | None) -> str:
    """The file's text with all of the report's findings accepted. Its reasons, comments and other entries stay."""
    document = read_toml(path) if path.exists() else tomlkit.parse(_HEAD)
    entries = _entries(document, path)
    new = [finding for finding in report.findings if not any(entry.covers(finding) for entry in entries)]
    tables = {tuple(_key(finding).values()): finding for finding in reversed(new)}
    for finding in reversed(tables.values()):
        if not document.get("accepted"):
            document["accepted"] = tomlkit.aot()
        why = reason or f"Not reviewed yet. {finding.message.splitlines()[0]}"
        document["accepted"].append({**_key(finding), "reason": why})
    entries = _entries(document, path)
    for table, entry, positions in zip(document.get("accepted", ()), entries, claims(entries, report), strict=True):
        size = _largest(size_of(report, report.findings[position]) for position in positions)
        if size > (entry.size or 0):
            table["size"] = size
        if len(positions) > entry.count:
            table["count"] = len(positions)
    return tomlkit.dumps(document)


def _key(finding: Finding) -> dict[str, str]:
    place = place_of(finding)
    return {"cause": finding.cause, "phase": finding.phase, "module": place.module, "op": place.op}


def _largest(sizes: Iterable[float | None]) -> float:
    return float(f"{max(filter(None, sizes), default=0):.3g}")


def _entries(document: Any, path: Path) -> tuple[Entry, ...]:
    content = document.unwrap()
    tables = content.pop("accepted", [])
    if content or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise OnnxdiffError(f"{path} has {next(iter(content), 'something')} outside of its [[accepted]] tables.")
    for number, table in enumerate(tables, 1):
        if problem := _problem(table):
            raise OnnxdiffError(f"Entry {number} of {path}: {problem}.")
    return tuple(Entry(**table) for table in tables)


def _problem(table: dict[str, Any]) -> str | None:
    known = [field.name for field in fields(Entry)]
    for key, value in table.items():
        if key not in known:
            return unknown_key(key, known)
        if key == "size":
            if type(value) not in (int, float) or not value > 0:
                return f"size is {value!r}, and must be a positive number"
        elif key == "count":
            if type(value) is not int or value < 1:
                return f"count is {value!r}, and must be a positive whole number"
        elif not isinstance(value, str):
            return f"{key} is {value!r}, and must be text in quotes"
        elif value not in _CHOICES.get(key, [value]):
            return f"{key} is {value!r}, and must be one of {', '.join(_CHOICES[key])}"
    if missing := [key for key in ("cause", "module", "reason") if key not in table]:
        return f"{missing[0]} is missing"
    return None if table["reason"].strip() else "its reason is empty. Say why the difference is acceptable"
