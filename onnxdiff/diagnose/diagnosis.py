"""Find the cause of each claim that has a witness, and build its finding."""

from collections.abc import Mapping
from dataclasses import replace

from onnxdiff.core.claims import Claim, Witness
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result
from onnxdiff.diagnose.cause_list import CAUSES
from onnxdiff.diagnose.causes.raises import as_effect
from onnxdiff.diagnose.context import Context, Shared
from onnxdiff.diagnose.effects import with_effects
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.proposals import proposed_edits
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.diagnose.weight_changes import describe_weights
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.failure import Raises
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.latent import Latent
from onnxdiff.verify.weights import pair_one_to_one
from onnxdiff.verify.witnesses import RegionWitness, ResultsDiffer, WeightsDiffer


def diagnose(result: Result, forward: Forward | None = None) -> dict[Claim, Finding]:
    """For `Result.diagnosed`. A claim that no cause recognises gets no finding, and keeps its status all the same."""
    shared, explained = Shared(forward), dict[Claim, Explanation]()
    later = {claim.region for claim in result.claims if claim.differs and claim.phase != "forward"}
    for claim in result.claims:
        witness = claim.status.witness
        # A difference that the outputs do not show has a note, until a later phase shows it.
        shown = not claim.differs and claim.phase == "forward" and claim.region in later - {None}
        if witness and not (claim.finding or shown) and (found := _explain(_context(witness, shared, claim.differs))):
            explained[claim] = found
    origins: Mapping[Claim, Claim] = {}
    if forward:
        explained, origins = with_effects(forward.models, explained)
        origins = _with_the_error(explained, origins)
    findings = {claim: _finding(claim, explanation) for claim, explanation in explained.items()}
    return findings | {effect: findings[origin] for effect, origin in origins.items()}


def _with_the_error(explained: dict[Claim, Explanation], origins: Mapping[Claim, Claim]) -> dict[Claim, Claim]:
    """An error that follows from an earlier difference is told in that one's finding."""
    errors = [claim for claim in explained if isinstance(claim.status.witness, Raises)]
    # An argument that changes no value, such as keepdim, may be what the error shows. Its note would deny that.
    for claim in [x for x in explained if errors and isinstance(x.status.witness, Latent) and not x.differs]:
        del explained[claim]
    for claim in errors:
        if isinstance(witness := claim.status.witness, Raises) and witness.origin is not None:
            for first in (x for x in (*explained, *origins) if x.differs and x.region == witness.origin):
                origin = origins.get(first, first)
                explained[origin] = as_effect(witness, explained[origin])
                del explained[claim]
                return {**origins, claim: origin}
    return dict(origins)


def _context(witness: Witness, shared: Shared, differs: bool) -> Context[Witness]:
    if isinstance(witness, ResultsDiffer):
        return RegionContext(witness, shared, differs)
    return Context(witness, shared, differs)


def _explain(context: Context[Witness]) -> Explanation | None:
    """A cause whose experiments fail has recognised nothing."""
    for takes, recognise in CAUSES:
        if isinstance(context.witness, takes) and (explanation := attempt(recognise, context)):
            if not isinstance(context, RegionContext):
                return explanation
            edits = (*explanation.edits, *proposed_edits(context))
            return replace(_with_other_weights(context, explanation), edits=edits)
    return None


def _with_other_weights(context: RegionContext, explanation: Explanation) -> Explanation:
    """Unequal weights that do not pair one to one have no claim of their own, and are only mentioned."""
    if not context.witness.weights_too or not context.aligned.call_pairs or context.aligned.same_spelling:
        return explanation
    if pair_one_to_one(context.models, context.region):
        return explanation
    also = describe_weights(context.shared.weight_changes, context.models.unequal_weights(context.region))
    return replace(explanation, message=f"{explanation.message} The weights differ too. {also.message}", kind=None)


def _finding(claim: Claim, explanation: Explanation) -> Finding:
    witness = claim.status.witness
    measured = witness.divergence if isinstance(witness, ResultsDiffer | WeightsDiffer) else None
    finding = Finding(
        explanation.cause,
        explanation.message,
        explanation.a,
        explanation.b,
        claim.phase,
        explanation.side,
        explanation.fix,
        explanation.verified,
        explanation.evidence or (measured.evidence if measured else None),
        explanation.kind,
        claim.region,
        explanation.rule,
        edits=explanation.edits,
    )
    if not isinstance(witness, RegionWitness):
        return finding
    message = finding.message
    if witness.hidden:
        message += " This input and these weights hide it, and others show it."
    if witness.padding:
        message += f" It lies only where the input {witness.padding} is 0, and reaches no other position."
        if not claim.differs:
            return replace(finding, message=message, fix=None, verified=False)
        message += f" To leave it out, pass --where {witness.padding}."
    return replace(finding, message=message)
