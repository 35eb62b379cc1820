"""One loop sums, divides or changes the gradients otherwise on their way to the optimizer."""

from statistics import fmean

from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.given import GivenDiffer, Passage


def recognise(context: Context[GivenDiffer]) -> Explanation | None:
    witness, (a, b) = context.witness, context.witness
    places = {side: witness[side].update.reduction or witness[side].update.place for side in SIDES}
    for side in SIDES:
        own, other = witness[side], witness[opposite(side)]
        if own.misfit > witness.limit >= other.misfit:
            message = (
                f"{_where(witness, side)} the optimizer's gradient of {own.weight} is not the sum over all ranks and "
                "calls, scaled as the others are. In the other run it is."
            )
            fix = "Reduce and clip every gradient once, after the last call, and clear it only after the step."
            return on_one_side(side, places[side], sentence(message), fix=fix)
    if max(a.misfit, b.misfit) > witness.limit or not (a.factor and b.factor):
        message = "The two loops change the gradients in other ways between the backward pass and the optimizer."
        return Explanation(message, *places.values(), fix="Compare the code between backward() and step().")
    for side in SIDES:
        ratio = witness[side].factor / witness[opposite(side)].factor
        if cause := _cause(witness, witness[side], ratio):
            given = sentence(
                f"{_where(witness, side)} the optimizer is given {ratio:.3g} times the other run's gradients."
            )
            return on_one_side(side, places[side], f"{cause[0]} {given}", fix=cause[1])
    message = (
        f"{_where(witness, 'a')} the optimizer is given {a.factor / b.factor:.3g} times the other run's gradients."
    )
    fix = "Scale the loss, and reduce and unscale the gradients, alike in both runs."
    return Explanation(sentence(message), *places.values(), fix=fix)


def _where(witness: GivenDiffer, side: SideName) -> str:
    summed = witness[side].update.accumulation
    return f"on ranks {listed(summed.ranks, 8)}" if summed and summed.ranks[1:] else f"in {witness.models.name(side)}"


def _cause(witness: GivenDiffer, own: Passage, ratio: float) -> tuple[str, str] | None:
    assert own.update.accumulation is not None
    replicas, calls, near = own.update.accumulation.replicas, own.update.calls, witness.near
    of_mean = own.factor * fmean(own.update.accumulation.scales) * replicas
    if near(ratio, replicas) and near(of_mean, replicas):
        return "The gradients are summed over the ranks where they should be averaged.", f"Divide them by {replicas}."
    if near(ratio, 1 / replicas) and near(of_mean, 1 / replicas):
        return "The gradients are divided by the number of ranks once too often.", "Leave one division out."
    if near(ratio, calls) and near(of_mean, 1):
        return "The accumulated calls are summed where they should be averaged.", f"Divide each loss by {calls}."
    return None
