"""A claim is one statement about something that the user could observe. Only claims decide a verdict."""

from dataclasses import dataclass

from onnxdiff.core.report import Finding, ObservableKind, Phase


@dataclass(frozen=True)
class Observable:
    kind: ObservableKind
    name: str


CALLS = Observable("call", "the calls' results")
GRADIENTS = Observable("gradient", "the calls' gradients")
MODEL_GRADIENTS = Observable("gradient", "the gradients of the model's own backward pass")
UPDATES = Observable("update", "the optimizer's updates")
STATE = Observable("state", "the buffers that the run writes")
COMPILED_OUTPUTS = Observable("output", "the compiled model's outputs")
TRIALS = Observable("output", "the outputs on other inputs")
REPEATS = Observable("call", "the calls' results from run to run")


class Witness:
    """A difference that was measured, with all that is needed to measure it again. It holds no words for the user."""

    @property
    def fault(self) -> str:
        """Tells this fault from others at its place, on any input. Files of accepted differences store it."""
        return "differs"

    @property
    def size(self) -> float | None:
        """As a multiple of what rounding explains, where the fault has a size."""
        return None


@dataclass(frozen=True)
class Agrees:
    evidence: str
    witness: Witness | None = None
    """A difference on the way that the evidence shows to be harmless. It becomes a note."""


@dataclass(frozen=True)
class Differs:
    witness: Witness


@dataclass(frozen=True)
class Unknown:
    reason: str
    witness: Witness | None = None
    """What looks different, where that could not be confirmed. It becomes a note."""


@dataclass(frozen=True)
class Waived:
    option: str
    witness: Witness | None = None


Status = Agrees | Differs | Unknown | Waived


@dataclass(frozen=True, eq=False)
class Claim:
    about: tuple[Observable, ...]
    status: Status
    phase: Phase = "forward"
    region: int | None = None
    finding: Finding | None = None
    """The diagnosis. The report shows it as a finding if the claim differs, and else as a note."""

    @property
    def differs(self) -> bool:
        return isinstance(self.status, Differs)
