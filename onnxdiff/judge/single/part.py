"""What one phase of a check contributes to the report."""

from dataclasses import dataclass, replace

from onnxdiff.core.report import Finding, RegionResult


@dataclass(frozen=True)
class Part:
    regions: tuple[RegionResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    """Findings and notes index this part's own regions."""

    def overlaid(self, other: "Part") -> "Part":
        """With the findings and notes of a phase that has no regions of its own, and indexes this part's."""
        regions = list(self.regions)
        for finding in other.findings:
            if finding.region is not None and regions[finding.region].result in ("rounding", "not judged"):
                regions[finding.region] = replace(regions[finding.region], result=finding.cause, reason=None)
        return Part(tuple(regions), self.findings + other.findings, self.notes + other.notes)

    def __add__(self, later: "Part") -> "Part":
        def shifted(items: tuple[Finding, ...]) -> tuple[Finding, ...]:
            return tuple(x if x.region is None else replace(x, region=x.region + len(self.regions)) for x in items)

        return Part(
            self.regions + later.regions, self.findings + shifted(later.findings), self.notes + shifted(later.notes)
        )
