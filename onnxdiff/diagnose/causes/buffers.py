"""The two sides keep other running statistics, or other state."""

from collections.abc import Mapping
from dataclasses import replace

from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.known.rules import applied, rules_for, side_of
from onnxdiff.reference import tolerances
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.state import BufferDiffers


def recognise(context: Context[BufferDiffers]) -> Explanation | None:
    witness, models = context.witness, context.witness.models
    message, fix = _momentum(witness, witness.rates) if witness.rates else _words(witness)
    a, b = (place_of(witness.writers[side]) for side in SIDES)
    found = Explanation(sentence(message), a, b, fix=fix, kind=witness.fault)
    if witness.divergence and witness.divergence.evidence:
        found = replace(found, evidence=f"In {witness.names['a']}: {witness.divergence.evidence}")
    if witness.aspect == "start":
        return replace(found, cause="weights")
    if witness.rates and _is_reversed(witness.rates) and (known := rules_for(models, "statistics", "momentum")):
        return replace(found, rule=known[0].name)
    biased_in_paddle = witness.aspect == "biased variance" and witness.side == side_of(models, "paddle")
    if biased_in_paddle and (known := rules_for(models, "statistics", "biased")):
        return applied(known[0], models, found)
    return found


def _words(witness: BufferDiffers) -> tuple[str, str]:
    side, names = witness.side or "a", " and ".join(witness.names.values())
    own, other = witness.models.name(side), witness.models.name(opposite(side))
    match witness.aspect:
        case "one side keeps it":
            return (
                f"Only {own} keeps a buffer up to date here: {names}.",
                "Track the same statistics on both sides, or none.",
            )
        case "start":
            return (
                f"Before the call, {names} differ, which shows only in eval mode.",
                "Load the running statistics along with the weights.",
            )
        case "one side is idle":
            return (
                f"{other} updates its running statistics here, and {own} does not.",
                "Give the layer the same mode and momentum on both sides.",
            )
        case "biased variance":
            return (
                f"{own}'s running variance takes in the biased variance (divided by n), and {other}'s the unbiased "
                f"one (divided by n - 1). Here n is {witness.count}.",
                "No argument changes the divisor. It shows only in eval mode, and less with larger batches.",
            )
    message = f"From the same input and the same old values, {names} get other values."
    return message, "Compare how the two sides update them."


def _momentum(witness: BufferDiffers, rates: Mapping[SideName, float]) -> tuple[str, str]:
    a, b = (witness.models.name(side) for side in SIDES)
    message = f"{a}'s running statistics take in {rates['a']:.5g} of each batch's, and {b}'s {rates['b']:.5g}"
    message += ": their momentum counts the other way round." if _is_reversed(rates) else ": their momentum differs."
    if not ((call := witness.writers["a"]) and isinstance(call.arguments.get("momentum"), float)):
        return message, "Use the same momentum."
    keeps = witness.models.sides["a"].framework.momentum_is_kept_share
    return message, f"Pass momentum={1 - rates['b'] if keeps else rates['b']:.6g} to {a}'s layer."


def _is_reversed(rates: Mapping[SideName, float]) -> bool:
    return abs(rates["a"] + rates["b"] - 1) < tolerances.SAME_RATE
