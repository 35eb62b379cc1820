"""What one of the later phases found."""

from dataclasses import dataclass, field

from onnxdiff.core.report import Finding


@dataclass
class PhaseResult:
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    unjudged: dict[int, str] = field(default_factory=dict)
    """Reasons, by the region's index."""
    in_doubt: bool = False
    excess: dict[int, float] = field(default_factory=dict)
    """Errors as multiples of their bounds: of gradients by the region's index, of updates by the step's."""

    def add(self, other: "PhaseResult") -> None:
        """All but the errors, which each phase counts in its own way."""
        self.findings += other.findings
        self.notes += other.notes
        self.unjudged |= other.unjudged
        self.in_doubt |= other.in_doubt
