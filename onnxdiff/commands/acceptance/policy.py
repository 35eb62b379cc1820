"""`--allow` and `--accept`, as a function of a result. Each claim is waived on its own, by its own diagnosis."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast, get_args

from onnxdiff.commands.acceptance.entries import Entry, entry_for, size_for
from onnxdiff.core.claims import Claim, Observable, Unknown, Waived
from onnxdiff.core.report import OTHER_SHAPES, Cause, Finding
from onnxdiff.core.result import Result, claimed
from onnxdiff.diagnose.known.table import rules
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference import tolerances

_UNPINNED = Finding(
    "unexplained",
    "An accepted entry names no fault, so it would also excuse another fault at its place.",
    fix="Run once without --accept, and give that report to onnxdiff accept. It adds the fault to each entry.",
)


@dataclass(frozen=True)
class Policy:
    allowed: frozenset[str] = frozenset()
    entries: tuple[Entry, ...] = ()

    def apply(self, result: Result) -> Result:
        """A claim with no diagnosis is never waived."""
        diagnosed = {claim: claim.finding for claim in result.claims if claim.differs and claim.finding}
        entries = {claim: entry_for(self.entries, x, x.faults[0]) for claim, x in diagnosed.items()}
        lines: dict[Entry | None, set[object]] = defaultdict(set)
        for claim, finding in diagnosed.items():
            lines[entries[claim]].add((finding.a, finding.b, finding.a or finding.b or finding.message))

        def judged(claim: Claim) -> Claim:
            if (finding := diagnosed.get(claim)) is None:
                return claim
            objection = None
            if entry := entries[claim]:
                size = size_for(entry, finding, finding.faults[0], result.regions)
                if not (objection := _objection(entry, size, len(lines[entry]))):
                    return _waived(claim, finding, "--accept", f"Accepted: {entry.reason}")
            if name := next((x for x in (finding.cause, finding.rule) if x in self.allowed), None):
                return _waived(claim, finding, "--allow", f"Allowed, as is every {name} finding.")
            if objection:
                return replace(claim, finding=replace(finding, message=f"{finding.message}\n{objection}", kind=None))
            return claim

        notes = [_gone_note(entry) for entry in self.entries if entry not in lines]
        if any(entry.fault is None and entry.phase != "forward" for entry in self.entries if entry in lines):
            notes.append(_UNPINNED)
        after = replace(result, claims=tuple(map(judged, result.claims))) + Result(notes=tuple(notes))
        waived = sum(x.differs for x in after.claims) < sum(x.differs for x in result.claims)
        return after + _behind_a_waiver(result) if waived else after


def read_policy(allow: str | Iterable[str], accept: str | os.PathLike[str] | None) -> Policy:
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    if unknown := [name for name in sorted(allowed - {*get_args(Cause), OTHER_SHAPES}) if name not in rules()]:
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


def _waived(claim: Claim, finding: Finding, option: str, words: str) -> Claim:
    note = replace(finding, message=f"{finding.message}\n{words}", kind=finding.kind and f"{finding.kind} {words}")
    return replace(claim, status=Waived(option, claim.status.witness), finding=note)


def _behind_a_waiver(result: Result) -> Result:
    """After a waived difference two runs are apart, so a part that was not judged could hide another one."""
    differing = {claim.region for claim in result.claims if claim.differs}
    for index, region in enumerate(result.regions) if len(result.sides) > 1 else ():
        apart = region.drift is None or region.drift > tolerances.LAST_BITS
        if region.result == "not judged" and index not in differing and apart:
            about = Observable("call", "what follows a waived difference")
            return claimed(Claim((about,), Unknown(region.reason or "it was not judged")))
    return Result()
