"""What any phase of any command gives: claims, and what the report shows beside them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Unknown, Witness
from onnxdiff.core.grouping import once_for_each_place
from onnxdiff.core.report import (
    Coverage,
    Fault,
    Finding,
    Gap,
    Patch,
    Phase,
    RegionResult,
    SideName,
    SideSummary,
    StepResult,
)


@dataclass(frozen=True)
class Result:
    claims: tuple[Claim, ...] = ()
    asked: tuple[Observable, ...] = ()
    """Each of these is unknown unless a claim is about it, so that a phase that was skipped cannot pass."""
    notes: tuple[Finding, ...] = ()
    """Those that rest on no claim."""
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
    trials: tuple[str, ...] | None = None
    patch: Patch | None = None
    """Set last of all, so no sum has one."""

    def __add__(self, later: "Result") -> "Result":
        """A later phase's claims index its own regions if it has any, and else these."""
        if self.regions and later.regions:
            later = later.renumbered(lambda index: index + len(self.regions))
        regions = [*self.regions, *later.regions]
        for index, reason in later.unjudged.items() if regions else ():
            if regions[index].result == "rounding":
                regions[index] = replace(regions[index], result="not judged", reason=reason)
        return Result(
            self.claims + later.claims,
            self.asked + later.asked,
            self.notes + later.notes,
            tuple(regions),
            {} if regions else {**self.unjudged, **later.unjudged},
            self.steps + later.steps,
            {**self.errors, **later.errors},
            later.coverage if later.sides else self.coverage,
            later.sides or self.sides,
            later.details or self.details,
            self.output_gaps + later.output_gaps,
            self.layer_gaps + later.layer_gaps,
            self.trials if later.trials is None else later.trials,
        )

    @property
    def differs(self) -> bool:
        return any(claim.differs for claim in self.claims)

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The differing claims as the report shows them."""
        return once_for_each_place(claim.finding or _undiagnosed(claim) for claim in self.claims if claim.differs)

    @property
    def all_notes(self) -> tuple[Finding, ...]:
        own = (claim.finding for claim in self.claims if claim.finding and not claim.differs)
        return (*once_for_each_place(own), *self.notes)

    def diagnosed(self, findings: Mapping[Claim, Finding]) -> "Result":
        """Each claim with its finding. The witnesses go, since they hold both runs in memory."""

        def with_finding(claim: Claim) -> Claim:
            if (witness := claim.status.witness) is None or claim.finding:
                return claim
            fault = Fault(witness.fault, witness.size)
            finding = replace(findings[claim], faults=(fault,)) if claim in findings else None
            return replace(claim, status=replace(claim.status, witness=Witness()), finding=finding)

        return replace(self, claims=tuple(map(with_finding, self.claims)))

    def reworded(self, change: Callable[[Finding], Finding], *, notes_too: bool = False) -> "Result":
        """With each finding changed. No claim comes or goes."""

        def changed(claim: Claim) -> Claim:
            chosen = claim.finding and (claim.differs or notes_too)
            return replace(claim, finding=change(claim.finding)) if claim.finding and chosen else claim

        notes = tuple(map(change, self.notes)) if notes_too else self.notes
        return replace(self, claims=tuple(map(changed, self.claims)), notes=notes)

    def renumbered(self, position: Callable[[int], int | None]) -> "Result":
        """With other indices for the regions that its claims and notes point to."""

        def moved(index: int | None) -> int | None:
            return None if index is None else position(index)

        claims = tuple(replace(claim, region=moved(claim.region)) for claim in self.claims)
        return replace(self, claims=claims).reworded(lambda x: replace(x, region=moved(x.region)), notes_too=True)


def claimed(*claims: Claim) -> Result:
    return Result(claims)


def unknown(about: Observable, message: str, phase: Phase = "forward") -> Result:
    """A claim that could not be judged, with a note that says so."""
    return doubted(about, Finding("unexplained", message, phase=phase))


def doubted(about: Observable, note: Finding) -> Result:
    return Result((Claim((about,), Unknown(note.message), note.phase, note.region),), notes=(note,))


def observed(about: Observable, findings: Iterable[Finding] = (), doubt: str | None = None) -> Result:
    """The claims of a check that words what it measures, and so needs no diagnosis."""
    claims = [
        Claim((about,), Differs(Witness()), x.phase, x.region, replace(x, faults=x.faults or (Fault(about.name),)))
        for x in findings
    ]
    if doubt:
        claims.append(Claim((about,), Unknown(doubt)))
    return Result(tuple(claims) or (Claim((about,), Agrees("its own check")),))


def _undiagnosed(claim: Claim) -> Finding:
    message = f"A difference was measured in {claim.about[0].name}, and no cause was found for it."
    return Finding("unexplained", message, phase=claim.phase, region=claim.region)
