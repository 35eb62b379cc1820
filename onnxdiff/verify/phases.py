"""Add the claims of the phases that a run asks for beyond the forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from onnxdiff.core.claims import UPDATES, Agrees, Claim, Differs, Unknown
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result, unknown
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.gradients.given import verify_given
from onnxdiff.verify.gradients.groups import GradientContext, takes_gradient
from onnxdiff.verify.gradients.own_pass import own_pass
from onnxdiff.verify.gradients.replayed import verify_replayed
from onnxdiff.verify.gradients.stored import verify_stored
from onnxdiff.verify.gradients.whole_pass import drift_by_region, paired_upstream, verify_whole_pass
from onnxdiff.verify.latent import Latent
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.state import changes_gradients, verify_state
from onnxdiff.verify.updates.steps import verify_steps
from onnxdiff.verify.updates.stored import verify_stored_steps
from onnxdiff.verify.weights import OneSidedTie
from onnxdiff.verify.witnesses import WeightsDiffer


def verify_training(
    forward: Forward,
    sides: Mapping[SideName, Side],
    mode: Mode,
    selection: Selection,
    folder: Path,
    progress: Callable[[str], None],
) -> Result:
    """The forward pass's result, extended. `folder` is for files that the witnesses refer to."""
    models, known, result = forward.models, forward.known, forward.result
    stored = all(side.capture.gradients is not None for side in models.sides.values())
    if mode.differentiates and stored:
        result += verify_stored(models, result, selection)
        result += verify_given(models, result)
        if mode.steps:
            result += verify_stored_steps(models, faulty=result.differs)
    elif mode.differentiates:
        progress("Running both models' backward pass")
        context, upstream = GradientContext(forward.fresh.plain), paired_upstream(models)
        own = own_pass(context, result, sides, upstream)
        result += verify_replayed(context, known, own, progress) + Result(notes=own.notes)
        result += verify_whole_pass(models, upstream, own.whole, result, selection)
        result += Result(errors={"gradient drift": drift_by_region(models, own.whole)})
    if mode.train or any(side.capture.state for side in models.sides.values()):
        progress("Judging the buffers")
        result += verify_state(forward.fresh.plain, known, selection, train=mode.train)
    if mode.steps and not stored:
        progress("Training both models")
        faulty = bool(known.ignored) or any(claim.differs and changes_gradients(claim) for claim in result.claims)
        steps = attempt(verify_steps, models, sides, mode.steps, paired_upstream(models), folder, faulty=faulty)
        if isinstance(steps, Failed):
            steps = unknown(UPDATES, f"The steps were not judged: {steps.reason}.", "step")
        result += steps
    return _without_repeated_faults(forward, result)


def _without_repeated_faults(forward: Forward, result: Result) -> Result:
    """A call that takes a gradient runs the calls before it again. Behind a fault, it cannot be judged itself."""
    models = forward.models
    taking = {x.index for x in models.regions if any(takes_gradient(call) for call in (*x.a.calls, *x.b.calls))}
    if not taking:
        return result
    faulty = {claim.region for claim in result.claims if claim.differs and claim.region is not None}
    if not forward.fresh.plain.same_weights:
        taking &= models.after(reader for index in faulty for reader in models.readers[index])
    doubt = Unknown("it takes a gradient through calls that differ")
    claims = (replace(x, status=doubt) if x.differs and x.region in taking else x for x in result.claims)
    return replace(result, claims=tuple(claims)) + Result(unjudged=dict.fromkeys(taking & faulty, doubt.reason))


def as_changes(result: Result) -> Result:
    """Between two ports, a difference that this input does not show is a note. In one model it is a change."""

    def strict(claim: Claim) -> Claim:
        witness = claim.status.witness
        if isinstance(claim.status, Agrees) and isinstance(witness, Latent | WeightsDiffer | OneSidedTie):
            return replace(claim, status=Differs(witness))
        return claim

    return replace(result, claims=tuple(map(strict, result.claims)))
