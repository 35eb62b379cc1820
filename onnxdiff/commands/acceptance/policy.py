"""`--allow` and `--accept`, as a function of a result."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast, get_args

from onnxdiff.commands.acceptance.entries import Entry, claims, size_of
from onnxdiff.core.report import Cause, Finding, Observation
from onnxdiff.core.result import Result, observed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.judge.known.table import rules
from onnxdiff.reference import tolerances


@dataclass(frozen=True)
class Policy:
    allowed: frozenset[str] = frozenset()
    entries: tuple[Entry, ...] = ()

    def apply(self, result: Result) -> Result:
        findings, reasons, gone = list(result.findings), {}, []
        for entry, positions in zip(self.entries, claims(self.entries, result), strict=True):
            if not positions:
                gone.append(_gone_note(entry))
            for position in positions:
                finding = findings[position]
                if objection := _objection(entry, size_of(result, finding), len(positions)):
                    findings[position] = replace(finding, message=f"{finding.message}\n{objection}", kind=None)
                else:
                    reasons[position] = f"Accepted: {entry.reason}"
        for position, finding in enumerate(findings):
            for name in filter(self.allowed.__contains__, (finding.cause, finding.rule)):
                reasons.setdefault(position, f"Allowed, as is every {name} finding.")
        return _waived(replace(result, findings=tuple(findings), notes=(*result.notes, *gone)), reasons)


def read_policy(allow: str | Iterable[str], accept: str | os.PathLike[str] | None) -> Policy:
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    if unknown := [name for name in sorted(allowed - set(get_args(Cause))) if name not in rules()]:
        close = "".join(f" Did you mean {name}?" for name in get_close_matches(unknown[0], rules(), 1))
        raise OnnxdiffError(
            f"There is no cause {unknown[0]} to allow, and no such rule.{close} "
            f"Choose from {', '.join(get_args(Cause))}, or give the rule that a finding names."
        )
    if accept is None:
        return Policy(allowed)
    from onnxdiff.commands.acceptance.toml_file import read_entries  # It needs pydantic and tomlkit.

    return Policy(allowed, read_entries(Path(accept)))


def _objection(entry: Entry, size: float | None, count: int) -> str | None:
    if count > entry.count:
        return f"This module has {count} such findings, and only {entry.count} accepted."
    if size is not None and entry.size is not None and size > tolerances.GROWTH * entry.size:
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


def _waived(result: Result, reasons: Mapping[int, str]) -> Result:
    """`reasons` has the words to add to each finding that becomes a note, by the finding's position."""
    if not reasons:
        return result
    findings = tuple(finding for index, finding in enumerate(result.findings) if index not in reasons)
    notes = (
        replace(x, message=f"{x.message}\n{reasons[index]}", kind=x.kind and f"{x.kind} {reasons[index]}")
        for index, x in enumerate(result.findings)
        if index in reasons
    )
    entries = (
        replace(x, status="unknown" if x.doubt else "waived") if x.status == "differs" and not findings else x
        for x in result.observations
    )
    result = replace(result, observations=tuple(entries), findings=findings, notes=(*notes, *result.notes))
    # After a waived difference two runs are apart, so a part that was not judged could hide another one.
    for region in result.regions if len(result.sides) > 1 else ():
        if region.result == "not judged" and (region.drift is None or region.drift > tolerances.LAST_BITS):
            return result + observed(
                Observation("call", "what follows a waived difference"), doubt=region.reason or "it was not judged"
            )
    return result
