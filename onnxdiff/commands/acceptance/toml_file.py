"""The file of accepted differences: one `[[accepted]]` table for each."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import tomlkit
from pydantic import BaseModel, Field

from onnxdiff.commands.acceptance.entries import Entry, entry_for, place_of, size_for
from onnxdiff.core.report import Cause, Fault, Finding, Phase, ReportData
from onnxdiff.core.toml import problem_in, read_toml
from onnxdiff.errors import OnnxdiffError

_HEAD = "# Differences that onnxdiff reports as notes. size is the error as a multiple of what rounding explains.\n"


class _Table(BaseModel, strict=True, extra="forbid"):
    cause: Cause = Field(description=f"one of {', '.join(get_args(Cause))}")
    module: str
    reason: str
    phase: Phase = Field("forward", description=f"one of {', '.join(get_args(Phase))}")
    op: str | None = None
    fault: str | None = None
    size: float | None = Field(None, gt=0, description="a positive number")
    count: int = Field(1, gt=0, description="a positive whole number")


def read_entries(path: Path) -> tuple[Entry, ...]:
    if not path.exists():
        raise OnnxdiffError(f"{path} does not exist. Write it with: onnxdiff accept report.json --output {path}")
    return _entries(read_toml(path), path)


def extended(path: Path, report: ReportData, reason: str | None) -> str:
    """The file's text with all of the report's findings accepted. Its reasons, comments and other entries stay."""
    document = read_toml(path) if path.exists() else tomlkit.parse(_HEAD)
    # A report from before 0.2.0 names no faults.
    found = [(finding, fault) for finding in report.findings for fault in finding.faults or (Fault(""),)]
    for finding, fault in found:
        entries = _entries(document, path)
        entry = entry_for(entries, finding, fault)
        if entry is None:
            why = reason or f"Not reviewed yet. {finding.message.splitlines()[0]}"
            if not document.get("accepted"):
                document["accepted"] = tomlkit.aot()
            document["accepted"].append(
                {**_key(finding), **({"fault": fault.name} if fault.name else {}), "reason": why}
            )
        elif entry.fault is None and fault.name and entry.phase != "forward":
            document["accepted"][entries.index(entry)]["fault"] = fault.name
    entries = _entries(document, path)
    for table, entry in zip(document.get("accepted", ()), entries, strict=True):
        own = [(finding, fault) for finding, fault in found if entry_for(entries, finding, fault) is entry]
        size = _largest(size_for(entry, finding, fault, report.regions) for finding, fault in own)
        if size > (entry.size or 0):
            table["size"] = size
        if (count := len({id(finding) for finding, _ in own})) > entry.count:
            table["count"] = count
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
        empty = not str(table.get("reason")).strip() and "its reason is empty. Say why the difference is acceptable"
        if problem := problem_in(table, _Table) or empty:
            raise OnnxdiffError(f"Entry {number} of {path}: {problem}.")
    return tuple(Entry(**table) for table in tables)
