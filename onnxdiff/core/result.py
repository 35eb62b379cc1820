"""What any phase of any command gives, and the one function that turns it into a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxdiff.core.mode import Mode
from onnxdiff.core.report import (
    Coverage,
    Finding,
    Gap,
    Observation,
    RegionResult,
    SideName,
    SideSummary,
    StepResult,
    Verdict,
)

CALLS = Observation("call", "the calls' results")
GRADIENTS = Observation("gradient", "the calls' gradients")
MODEL_GRADIENTS = Observation("gradient", "the gradients of the model's own backward pass")
UPDATES = Observation("update", "the optimizer's updates")
STATE = Observation("state", "the buffers that the run writes")
COMPILED_OUTPUTS = Observation("output", "the compiled model's outputs")
REPEATS = Observation("call", "the calls' results from run to run")
_WORST_FIRST = ("differs", "unknown", "agrees", "waived")


@dataclass(frozen=True)
class Result:
    observations: tuple[Observation, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    regions: tuple[RegionResult, ...] = ()
    unjudged: Mapping[int, str] = field(default_factory=dict)
    """For a phase with no regions of its own: why it left out some of an earlier phase's, by their index."""
    steps: tuple[StepResult, ...] = ()
    errors: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    """Series of sizes for the plots, by region or by step."""
    coverage: Coverage = field(default_factory=Coverage)
    """The counts of calls. Those of regions are made last."""
    sides: Mapping[SideName, SideSummary] = field(default_factory=dict)
    details: Mapping[str, Any] | None = None
    output_gaps: tuple[Gap, ...] = ()
    layer_gaps: tuple[Gap, ...] = ()

    def __add__(self, later: "Result") -> "Result":
        """A later phase's findings index its own regions if it has any, and else these."""
        shift = len(self.regions) if later.regions else 0
        regions = [*self.regions, *later.regions]
        for index, reason in later.unjudged.items() if regions else ():
            if regions[index].result == "rounding":
                regions[index] = replace(regions[index], result="not judged", reason=reason)
        for finding in later.findings if regions and not later.regions else ():
            if finding.region is not None and regions[finding.region].result in ("rounding", "not judged"):
                regions[finding.region] = replace(regions[finding.region], result=finding.cause, reason=None)

        def shifted(items: tuple[Finding, ...]) -> tuple[Finding, ...]:
            return tuple(x if x.region is None else replace(x, region=x.region + shift) for x in items)

        return Result(
            _merged(self.observations + later.observations),
            self.findings + shifted(later.findings),
            self.notes + shifted(later.notes),
            tuple(regions),
            {} if regions else {**self.unjudged, **later.unjudged},
            self.steps + later.steps,
            {**self.errors, **later.errors},
            later.coverage if later.sides else self.coverage,
            later.sides or self.sides,
            later.details or self.details,
            self.output_gaps + later.output_gaps,
            self.layer_gaps + later.layer_gaps,
        )


def observed(entry: Observation, findings: Iterable[Finding] = (), doubt: str | None = None) -> Result:
    """Settle an entry by what its phase found, and by why the phase could not judge all of it."""
    found = tuple(findings)
    settled = replace(entry, status="differs" if found else "unknown" if doubt else "agrees", doubt=doubt)
    return Result((settled,), found)


def doubted(entry: Observation, note: Finding) -> Result:
    return observed(entry, doubt=note.message) + Result(notes=(note,))


def verdict_of(result: Result) -> Verdict:
    """A match is earned: a run that settles nothing, or leaves anything unknown, has none."""
    if result.findings:
        return "mismatch"
    statuses = {entry.status for entry in result.observations}
    return "match" if statuses and statuses <= {"agrees", "waived"} else "inconclusive"


def _merged(entries: Iterable[Observation]) -> tuple[Observation, ...]:
    """An entry that nothing has looked at gives way. Otherwise the worse status stands, and any doubt."""
    merged: dict[tuple[str, str], Observation] = {}
    for new in entries:
        old = merged.get((new.kind, new.name))
        if old and (old.status != "unknown" or old.doubt):
            new = replace(new, status=min(old.status, new.status, key=_WORST_FIRST.index), doubt=old.doubt or new.doubt)
        merged[new.kind, new.name] = new
    return tuple(merged.values())


def expected(mode: Mode, *, repeats: bool = False, compiled: bool = False) -> Result:
    """The entries that a run was asked for, all unknown, so that a phase that is skipped cannot pass."""
    asked = {
        GRADIENTS: mode.differentiates,
        MODEL_GRADIENTS: mode.differentiates,
        UPDATES: mode.steps,
        REPEATS: repeats,
        COMPILED_OUTPUTS: compiled,
    }
    return Result(tuple(entry for entry, wanted in asked.items() if wanted))
