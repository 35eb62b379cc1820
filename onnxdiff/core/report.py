"""The result of a run. Every view is made from a `Report` and adds no judgement of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxdiff.core.place import Place

Cause = Literal["weights", "definition", "kernel", "precision", "exporter", "runtime", "rounding", "unexplained"]
Phase = Literal["forward", "backward", "state", "step"]
SideName = Literal["a", "b"]
Verdict = Literal["match", "mismatch", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """A finding, or a note: they have the same form."""

    cause: Cause
    message: str
    a: Place | None = None
    b: Place | None = None
    phase: Phase = "forward"
    side: SideName | None = None
    """The side at fault, where one is at fault alone."""
    fix: str | None = None
    verified: bool = False
    """A native replay with the fix made the difference go away."""
    evidence: str | None = None
    """How large the difference is, and where in the tensor."""
    kind: str | None = None
    """Equal for findings that are one fault made in several places. The views show those together."""
    region: int | None = None
    """An index into the report's regions."""


@dataclass(frozen=True)
class RegionResult:
    a: tuple[Place, ...]
    b: tuple[Place, ...]
    result: Cause | Literal["ignored", "not judged"]
    """`rounding` where the two sides agree."""
    excess: float | None = None
    """The region's own largest error on equal inputs, as a multiple of its bound."""
    drift: float | None = None
    """How far the two recorded runs are apart at the region's output, relative to the values' size."""
    reason: str | None = None
    """Why it was not judged."""


@dataclass(frozen=True)
class Coverage:
    regions: int = 0
    judged: int = 0
    not_judged: int = 0
    ignored: int = 0
    calls: Mapping[SideName, int] = field(default_factory=dict)
    opaque_calls: Mapping[SideName, int] = field(default_factory=dict)
    """Calls that ONNX does not describe. They are judged by native replay."""
    unused_calls: Mapping[SideName, int] = field(default_factory=dict)
    """Calls whose results reach no compared output."""
    unpaired_parameters: Mapping[SideName, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class SideSummary:
    model: str
    """The name that the user gave, or a live model's class."""
    environment: Mapping[str, str]


@dataclass(frozen=True)
class StepResult:
    """One step of two runs that both train freely from the start."""

    step: int
    loss_a: float
    """Before the step's update."""
    loss_b: float
    weight_drift: float
    """After it: the norm of the difference of all paired weights, over the norm of B's."""
    rounding: bool | None
    """Whether rounding accounts for that drift. None where random draws or different starts part the runs."""


@dataclass(frozen=True)
class TrainingErrors:
    """The sizes that the later phases measured, for the plots. Regions go by the matcher's indexes."""

    gradient_excess: Mapping[int, float] = field(default_factory=dict)
    """A region's largest gradient error on equal input, as a multiple of its bound."""
    gradient_drift: Mapping[int, float] = field(default_factory=dict)
    """How far the two whole models' gradients of a region's weights are apart, relative to their size."""
    update_excess: Sequence[float] = ()
    """Each step's largest update error on equal weights and gradients, as a multiple of its bound."""


@dataclass(frozen=True, repr=False)
class Report:
    verdict: Verdict
    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    coverage: Coverage
    regions: tuple[RegionResult, ...]
    sides: Mapping[SideName, SideSummary]
    steps: tuple[StepResult, ...] = ()
    details: Mapping[str, Any] | None = None
    """What only the HTML page shows. Its form is private, and may change from release to release."""

    def to_json(self) -> str:
        """The text that `--json` writes."""
        from onnxdiff.report.json_view import to_json

        return to_json(self)

    def __str__(self) -> str:
        from onnxdiff.report.terminal import to_text

        return to_text(self)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from onnxdiff.report.page import notebook_html

        return notebook_html(self)

    def __bool__(self) -> bool:
        raise TypeError('A report has three possible verdicts and no truth value. Test report.verdict == "match".')
