"""`--allow` and `--accept`, as a function of a report."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from onnxdiff.commands.acceptance.entries import Entry, claims, size_of
from onnxdiff.commands.acceptance.toml_file import read_entries
from onnxdiff.commands.acceptance.waiving import waived
from onnxdiff.core.report import Cause, Finding, Report
from onnxdiff.errors import OnnxdiffError

GROWTH = 4.0
"""An accepted difference fails again at this many times its recorded size. Other inputs move a size by less."""


@dataclass(frozen=True)
class Policy:
    allowed: frozenset[str] = frozenset()
    entries: tuple[Entry, ...] = ()

    def apply(self, report: Report) -> Report:
        findings, reasons, gone = list(report.findings), {}, []
        for entry, positions in zip(self.entries, claims(self.entries, report), strict=True):
            if not positions:
                gone.append(_gone_note(entry))
            for position in positions:
                finding = findings[position]
                if objection := _objection(entry, size_of(report, finding), len(positions)):
                    findings[position] = replace(finding, message=f"{finding.message}\n{objection}", kind=None)
                else:
                    reasons[position] = f"Accepted: {entry.reason}"
        for position, finding in enumerate(findings):
            if finding.cause in self.allowed:
                reasons.setdefault(position, f"Allowed, as is every {finding.cause} finding.")
        return waived(replace(report, findings=tuple(findings), notes=(*report.notes, *gone)), reasons)


def read_policy(allow: str | Iterable[str], accept: str | os.PathLike[str] | None) -> Policy:
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    if unknown := sorted(allowed - set(get_args(Cause))):
        raise OnnxdiffError(f"There is no cause {unknown[0]} to allow. Choose from {', '.join(get_args(Cause))}.")
    return Policy(allowed, () if accept is None else read_entries(Path(accept)))


def _objection(entry: Entry, size: float | None, count: int) -> str | None:
    if count > entry.count:
        return f"This module has {count} such findings, and only {entry.count} accepted."
    if size is not None and entry.size is not None and size > GROWTH * entry.size:
        return f"This was accepted at {entry.size:.3g} times what rounding explains, and has grown to {size:.3g} times."
    return None


def _gone_note(entry: Entry) -> Finding:
    where = " in ".join(filter(None, [entry.op, entry.module])) or "the model"
    return Finding(
        cast(Any, entry.cause),
        f"The accepted {entry.cause} difference at {where} did not show in this run.",
        phase=cast(Any, entry.phase),
        fix="Remove its entry, unless another run needs it.",
    )
