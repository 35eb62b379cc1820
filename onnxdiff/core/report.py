"""What a report holds. Every view is made from it and adds no judgement of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from onnxdiff.core.edits import Edit
from onnxdiff.core.place import Place

Cause = Literal["weights", "definition", "kernel", "precision", "exporter", "runtime", "rounding", "unexplained"]
Phase = Literal["forward", "backward", "state", "step"]
SideName = Literal["a", "b"]
Verdict = Literal["match", "mismatch", "inconclusive"]
ObservableKind = Literal["output", "readout", "state", "gradient", "update", "call", "checkpoint"]
T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    """What tells one fault from another at the same place. `onnxdiff accept` stores it."""

    name: str
    size: float | None = None
    """As a multiple of what rounding explains."""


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
    rule: str | None = None
    """The name of the known difference that this is. `--allow` takes it."""
    faults: tuple[Fault, ...] = ()
    """One for each different fault that this finding stands for, as where a line runs in a loop."""
    trial: str | None = None
    """Which trial showed it, where the given input did not."""
    edits: tuple[Edit, ...] = field(default=(), compare=False, repr=False, metadata={"private": True})
    """What `--patch` may try, the likeliest first. No stored report holds them."""

    def at(self, side: SideName) -> Place | None:
        return self.a if side == "a" else self.b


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
    finding: int | None = None
    """An index into the findings: the one that accounts for it. Several regions can share one."""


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
    idle_parameters: Mapping[SideName, tuple[str, ...]] = field(default_factory=dict)
    """Those of them that a sync left out only because they did not run."""
    raised: bool = False
    """Side a raised. The regions cover what it did until then."""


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
class Gap:
    """How far the two recorded runs are apart in one output, or after one layer."""

    name: str
    largest: float | None = None
    """None where the shapes differ."""
    mean: float | None = None
    scale: float | None = None
    """The largest finite size among B's values."""
    counted: Literal["argmax", "elements"] | None = None
    """What the next two count: the top classes of scores, or the elements of integers such as tokens."""
    agreeing: int = 0
    count: int = 0


@dataclass(frozen=True)
class Observation:
    """Something that the user could observe, with the worst status among the claims about it."""

    kind: ObservableKind
    name: str
    status: Literal["unknown", "agrees", "differs", "waived"] = "unknown"
    doubt: str | None = None
    """Why a part of it could not be judged."""


@dataclass(frozen=True)
class Patch:
    """What `--patch` wrote, and what a comparison of the patched port gave."""

    file: str
    folder: str
    """Where to apply it."""
    edits: int
    verdict: Verdict
    left: tuple[Finding, ...]
    """The patched port's findings, with the lines of the patched files."""
    shared: tuple[str, ...] = ()
    """The files that were not edited because the reference loads them too."""
    exhausted: bool = False
    """The search stopped at its limit."""


@dataclass(frozen=True, repr=False)
class ReportData:
    verdict: Verdict
    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    coverage: Coverage
    regions: tuple[RegionResult, ...]
    sides: Mapping[SideName, SideSummary]
    steps: tuple[StepResult, ...] = ()
    details: Mapping[str, Any] | None = None
    """What only the HTML page shows. Its form is private, and may change from release to release."""
    observations: tuple[Observation, ...] = ()
    """What the verdict rests on."""
    output_gaps: tuple[Gap, ...] = ()
    layer_gaps: tuple[Gap, ...] = ()
    trials: tuple[str, ...] | None = None
    """What the whole models were tried on. Empty if no trial could run, and null if none was due."""
    patch: Patch | None = None


OTHER_SHAPES = "other-shapes"
"""What `--allow` takes to make notes of the differences that only other sizes show."""

SIDES: tuple[SideName, SideName] = ("a", "b")


class Both(Generic[T]):
    """A base for what has a part `a` and a part `b`, so that `pair[side]` gives one."""

    a: T
    b: T

    def __getitem__(self, side: SideName) -> T:
        return self.a if side == "a" else self.b

    def __iter__(self) -> Iterator[T]:
        return iter((self.a, self.b))


def opposite(side: SideName) -> SideName:
    return "b" if side == "a" else "a"


def finding_at(side: SideName, place: Place | None, cause: Cause, message: str, **more: Any) -> Finding:
    """A finding that has a place on one side only, and is that side's."""
    a, b = (place, None) if side == "a" else (None, place)
    return Finding(cause, message, a, b, side=side, **more)
