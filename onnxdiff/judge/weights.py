"""Findings and notes about weights."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, opposite
from onnxdiff.core.text import sentence
from onnxdiff.judge.blame import align_calls
from onnxdiff.judge.model_pair import ModelPair, Outcome
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.match.transfer import differing
from onnxdiff.match.weights import WeightPair

_MOST_DESCRIBED = 4
_TIE_ALIKE = "Tie them on both sides or on neither (tie_word_embeddings)."


def weights_finding(
    changes: WeightChanges, region: Region, pairs: Sequence[WeightPair], outcome: Outcome | None
) -> Finding:
    found = [changes.of(pair) for pair in pairs[:_MOST_DESCRIBED]]
    more = f" {len(pairs) - len(found)} more of its weights differ." if len(pairs) > len(found) else ""
    sides = {change.side for change in found}
    return Finding(
        "weights",
        " ".join(dict.fromkeys(sentence(change.message) for change in found)) + more,
        pairs[0].a.call.place,
        pairs[0].b.call.place,
        side=sides.pop() if len(sides) == 1 else None,
        fix=" ".join(dict.fromkeys(change.fix for change in found)),
        evidence=outcome.evidence if outcome else None,
        kind=" ".join(sorted({change.kind for change in found})),
        region=region.index,
    )


def weights_beside_faults(models: ModelPair, changes: WeightChanges, faults: Mapping[int, Finding]) -> list[Finding]:
    """Other weights in a call that differs anyway are a second fault, which waiving the first must leave."""
    regions = (models.regions[i] for i, x in sorted(faults.items()) if x.cause != "weights" and x.kind != _TIE_ALIKE)
    return [
        weights_finding(changes, region, unequal, None)
        for region in regions
        if (unequal := models.unequal_weights(region)) and align_calls(models, region).same_spelling
    ]


def independent_start(models: ModelPair, changes: WeightChanges) -> Finding | None:
    """One finding for two models that share no learned weight, instead of one for each layer."""
    unequal = {pair for region in models.regions for pair in models.unequal_weights(region)}
    fitting = [pair for pair in models.weights if pair.layout]
    learned = [pair for pair in fitting if models.sides["b"].capture.values[pair.b.piece.parameter].requires_grad]
    telling = [pair for pair in learned or fitting if pair.a.mixes_features]
    if not telling or not unequal.issuperset(telling):
        return None
    if any(changes.of(pair).kind not in ("unrelated", "unloaded") for pair in telling):
        return None
    return Finding(
        "weights",
        f"The two models were initialised independently: {len(unequal)} of {len(fitting)} paired weights differ, "
        "and no layer's have anything in common. Everything else was judged as if they were equal.",
        telling[0].a.call.place,
        telling[0].b.call.place,
        fix="Pass --sync-weights to copy b's weights into a, or load one checkpoint into both. "
        "--init compares the distributions that they were drawn from.",
    )


def tied_on_one_side(models: ModelPair, pair: WeightPair) -> Finding | None:
    """For a pair of which one side's parameter is also the partner of another parameter of the other side."""
    for side in SIDES if pair.a.mixes_features else ():
        own, partner = (getattr(pair, each).piece for each in (side, opposite(side)))
        if own.size != models.graphs[side].size(own.parameter):
            continue
        for earlier in takewhile(lambda each: each is not pair, models.weights):
            first, other = (getattr(earlier, each).piece for each in (side, opposite(side)))
            if first.parameter == own.parameter and other.parameter != partner.parameter and first.size == own.size:
                message = (
                    f"Only {models.name(side)} ties these weights: it uses {own.parameter} here too, where "
                    f"{models.name(opposite(side))} has {partner.parameter} apart from {other.parameter}."
                )
                places = pair.a.call.place, pair.b.call.place
                return Finding("definition", message, *places, fix=_TIE_ALIKE, kind=_TIE_ALIKE)
    return None


def tie_notes(models: ModelPair) -> Iterator[Finding]:
    """For one-sided ties between weights that are equal for now."""
    uses = [Counter(getattr(pair, side).piece.parameter for pair in models.weights) for side in SIDES]
    for pair in models.weights:
        lopsided = uses[0][pair.a.piece.parameter] != uses[1][pair.b.piece.parameter]
        note = tied_on_one_side(models, pair) if lopsided and pair.layout else None
        if note and not differing([pair], *(side.capture for side in models.sides.values())):
            yield replace(note, message=f"{note.message} They are equal now, and training would part them.")
