"""Follow up the trials of a comparison. Where one differs, both models are recorded on it and its regions judged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import cast

from onnxdiff.commands.acceptance.policy import read_policy
from onnxdiff.commands.options import Finished, Request
from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import TRIALS, Agrees, Claim, Differs, Unknown, Waived, Witness
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import OTHER_SHAPES, Fault, Finding, SideName
from onnxdiff.core.result import Result, claimed, doubted
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.match.outputs import OutputPair
from onnxdiff.recording.store import StoredTensors
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import Side
from onnxdiff.verify.trials.gaps import array_gap
from onnxdiff.verify.trials.running import Outcome, Trials
from onnxdiff.verify.trials.variations import GIVEN, WIDER

Compare = Callable[[Request], Finished]
"""Records both sides as they stand, and judges their regions."""


def can_start_early(
    sides: Mapping[SideName, Side], a: Capture, b: Capture, outputs: Sequence[OutputPair], request: Request
) -> bool:
    """Whether the trials can run while the regions are found and judged, and are all but sure to be needed.

    Gradients and labels need the regions first. A crash in a trial would lose the draws that a region needs. It would
    also lose a weight that was left in its model, and so would a trial that writes to it.
    """
    if not all(side.live and side.has_process for side in sides.values()):
        return False
    if request.mode.differentiates or request.options.repeat or any(x.random for x in (*a.calls, *b.calls)):
        return False
    if any(cast(StoredTensors, each.tensors).held for each in (a, b)):
        return False
    ends = [(a.tensors[pair.a], b.tensors[pair.b]) for pair in outputs if pair.a and pair.b]
    return bool(ends) and all(is_float(y.dtype) and array_gap(x, y) <= tolerances.TRIAL for x, y in ends)


def followed_up(
    given: Finished,
    trials: Trials,
    sides: Mapping[SideName, Side],
    request: Request,
    compare: Compare,
) -> Finished:
    """The given input's result, with what the trials add. They stop at the first difference that counts."""
    finished, seen, waive = given, set[object](), read_policy(request.options.allow, request.options.accept).apply
    if waive(given.result).differs:
        return given
    # A difference that only other shapes show must not stand in for one that the given shapes show too.
    apart = trials.outcomes(other_shapes=False) if OTHER_SHAPES in request.options.allow else ()
    differing = filter(trials.is_suspect, chain(apart, trials.outcomes()) if trials.comparable else ())
    in_padding = request.options.where and trials.given and trials.is_suspect(trials.given)
    if given.result.differs or request.options.ignore or in_padding:
        # Behind a waived difference every trial differs, so its parts tell nothing. A second call starts apart.
        suspects: Iterable[Outcome] = (each for each in differing if not each.variation.second_call)
    else:
        suspects = chain.from_iterable(map(trials.suspects, differing))
    for outcome in chain(suspects, trials.wider()):
        if outcome.variation in seen:
            continue
        seen.add(outcome.variation)
        finished = _with_trial(finished, outcome, trials, sides, request, compare)
        if waive(finished.result).differs:
            break
    return replace(finished, result=finished.result + _what_was_tried(trials))


def _with_trial(
    given: Finished,
    outcome: Outcome,
    trials: Trials,
    sides: Mapping[SideName, Side],
    request: Request,
    compare: Compare,
) -> Finished:
    name = trials.variations.name(outcome.variation)
    request.progress(f"Recording both models with {name}")
    options = replace(request.options, steps=0, repeat=0, exact=False, where=_where(request, outcome))
    mode = Mode(request.mode.train, request.mode.differentiates)
    runs = trials.runs
    runs.finish_early()
    try:
        with ExitStack() as stack:
            for key, side in sides.items():
                stack.enter_context(side.on_trial(runs.trial(outcome.variation, key), runs.usual_weights[key]))
            found = compare(replace(request, options=options, mode=mode))
    except (NotEvaluable, OnnxdiffError) as error:
        found = Finished(claimed(Claim((TRIALS,), Unknown(str(error)))))
    known = {_identity(claim) for claim in given.result.claims if claim.differs}
    new = [claim for claim in found.result.claims if claim.differs and _identity(claim) not in known]
    if outcome.variation in WIDER:  # So far out, much may differ that no user would meet. It only confirms a note.
        new = [x for x in new if x.finding and trials.latent & {x.finding.a, x.finding.b}]
    if not new:
        if options.ignore or outcome.variation in WIDER:  # What is left out may account for the gap.
            return given
        return replace(given, result=given.result + _without_a_place(found.result, outcome, trials))
    claims = tuple(_shown_by(claim, name, outcome, request) for claim in new)
    # Only the regions at fault join the report. The rest would repeat those of the given input.
    kept = sorted({claim.region for claim in claims if claim.region is not None})
    added = Result(claims, regions=tuple(found.result.regions[index] for index in kept)).renumbered(
        {index: at for at, index in enumerate(kept)}.get
    )
    first = len(given.result.regions)

    def with_reproducers(result: Result, folder: Path) -> Result:
        own = replace(result, claims=tuple(x for x in result.claims if x.differs), notes=())
        written = found.with_reproducers(own.renumbered(lambda index: kept[index - first]), folder)
        return result + Result(notes=written.notes)

    earlier = tuple(_unless_shown(claim, given.result, added) for claim in given.result.claims)
    # As where several inputs are joined, the page shows the sources, and no single run's tensors.
    sources = {key: x for each in (given, found) for key, x in (each.result.details or {}).get("sources", {}).items()}
    result = replace(given.result, claims=earlier, details={"sources": sources} if sources else None) + added
    return replace(given, result=result, with_reproducers=with_reproducers)


def _unless_shown(claim: Claim, given: Result, added: Result) -> Claim:
    """A note that the given input does not show something goes, once that has become a finding."""
    if not (isinstance(claim.status, Agrees) and claim.finding and claim.region is not None):
        return claim
    region = given.regions[claim.region]
    shown = any({finding.a, finding.b} & {*region.a, *region.b} for finding in added.findings)
    return replace(claim, finding=None) if shown else claim


def _where(request: Request, outcome: Outcome) -> str | None:
    """Two calls have two masks, and `--where` names one."""
    return None if outcome.variation.second_call else request.options.where


def _identity(claim: Claim) -> object:
    return claim.finding and (
        claim.phase,
        claim.finding.cause,
        claim.finding.a,
        claim.finding.b,
        claim.finding.faults[0].name,
    )


def _shown_by(claim: Claim, name: str, outcome: Outcome, request: Request) -> Claim:
    finding = claim.finding or Finding("unexplained", "A difference was measured, and no cause was found for it.")
    status = claim.status
    if outcome.variation.shapes and OTHER_SHAPES in request.options.allow:
        status = Waived(f"--allow {OTHER_SHAPES}", status.witness)
    elif outcome.variation.scale != 1 and finding.cause in ("kernel", "precision"):
        status = Agrees("only values of an exaggerated size show it", status.witness)
    return replace(claim, status=status, finding=of_trial(finding, name))


def of_trial(finding: Finding, name: str) -> Finding:
    message = f"{finding.message}\nIt shows with {name}."
    return replace(finding, message=message, trial=name, faults=finding.faults or (Fault(name),))


def _without_a_place(found: Result, outcome: Outcome, trials: Trials) -> Result:
    """What is left of a trial that differs, where none of its regions is newly at fault."""
    name = trials.variations.name(outcome.variation)
    doubts = [claim.status.reason for claim in found.claims if isinstance(claim.status, Unknown)]
    # A difference that is waived, or that lies in the padding alone, accounts for the gap.
    if any(x.differs or isinstance(x.status, Waived) or x.status.witness for x in found.claims):
        return Result()
    size = f"are up to {outcome.gap:.2g} of their size apart" if outcome.gap < float("inf") else "differ"
    what = f"The outputs {size}" if outcome.gap > trials.faint else "The gradients differ"
    finding = of_trial(Finding("unexplained", f"{what}, and no region was found at fault."), name)
    if not trials.is_random and trials.far_apart_in_float64(outcome):
        finding = replace(finding, evidence="The gap stays in float64.")
        return claimed(Claim((TRIALS,), Differs(Witness()), finding=finding))
    if doubts and trials.stays_apart(outcome):
        return doubted(TRIALS, replace(finding, evidence=f"Not all could be judged: {doubts[0]}."))
    return Result()  # Every region agrees, and their rounding adds up to the gap.


def _what_was_tried(trials: Trials) -> Result:
    ran = [each for each in trials.ran if each != GIVEN and trials.comparable]
    tried = tuple(dict.fromkeys(words for each in ran for words in trials.variations.words(each)))
    notes = [
        of_trial(
            Finding("definition", f"Side a refuses an input that side b takes: {reason}", side="a"),
            trials.variations.name(variation),
        )
        for variation, reason in list(trials.refusals.items())[:1]
    ]
    claims = (Claim((TRIALS,), Agrees("the whole models were run")),) if ran else ()
    return Result(claims, notes=tuple(notes), trials=tried)
