"""From claims to the verdict. It reads their statuses, and nothing else."""

from collections import defaultdict

from onnxdiff.core.claims import (
    COMPILED_OUTPUTS,
    GRADIENTS,
    MODEL_GRADIENTS,
    REPEATS,
    UPDATES,
    Agrees,
    Differs,
    Observable,
    Status,
    Unknown,
    Waived,
)
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Observation, Verdict
from onnxdiff.core.result import Result


def expected(mode: Mode, *, repeats: bool = False, compiled: bool = False) -> Result:
    """What a run in this mode must make a claim about."""
    asked = {
        GRADIENTS: mode.differentiates,
        MODEL_GRADIENTS: mode.differentiates,
        UPDATES: mode.steps,
        REPEATS: repeats,
        COMPILED_OUTPUTS: compiled,
    }
    return Result(asked=tuple(about for about, wanted in asked.items() if wanted))


def verdict_of(result: Result) -> Verdict:
    """A match is earned: a run that claims nothing, or leaves anything unknown, has none."""
    if result.differs:
        return "mismatch"
    settled = all(isinstance(claim.status, Agrees | Waived) for claim in result.claims)
    return "match" if result.claims and settled and not unclaimed(result) else "inconclusive"


def unclaimed(result: Result) -> list[Observable]:
    """What was asked for, and no phase has looked at."""
    covered = {about for claim in result.claims for about in claim.about}
    return [about for about in dict.fromkeys(result.asked) if about not in covered]


def observations(result: Result) -> tuple[Observation, ...]:
    """For the report: each thing that the user could observe, with the worst status that is claimed for it."""
    statuses: dict[Observable, list[Status]] = defaultdict(list, {about: [] for about in result.asked})
    for claim in result.claims:
        for about in claim.about:
            statuses[about].append(claim.status)
    return tuple(_observation(about, found) for about, found in statuses.items())


def _observation(about: Observable, statuses: list[Status]) -> Observation:
    doubt = next((status.reason for status in statuses if isinstance(status, Unknown)), None)
    if any(isinstance(status, Differs) for status in statuses):
        return Observation(about.kind, about.name, "differs", doubt)
    if doubt or not statuses:
        return Observation(about.kind, about.name, "unknown", doubt)
    waived = any(isinstance(status, Waived) for status in statuses)
    return Observation(about.kind, about.name, "waived" if waived else "agrees")
