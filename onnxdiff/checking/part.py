"""What one phase of a check contributes to the report."""

from dataclasses import dataclass, replace

from onnxdiff.report.model import Finding, RegionResult


@dataclass(frozen=True)
class Part:
    regions: tuple[RegionResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    """Findings and notes index this part's own regions."""

    def __add__(self, later: "Part") -> "Part":
        def shifted(items: tuple[Finding, ...]) -> tuple[Finding, ...]:
            return tuple(x if x.region is None else replace(x, region=x.region + len(self.regions)) for x in items)

        return Part(
            self.regions + later.regions, self.findings + shifted(later.findings), self.notes + shifted(later.notes)
        )
