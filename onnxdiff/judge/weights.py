"""Findings and notes about weights."""

from collections.abc import Sequence

from onnxdiff.core.regions import Region
from onnxdiff.core.report import Finding
from onnxdiff.core.text import sentence
from onnxdiff.judge.model_pair import ModelPair, Outcome
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.match.weights import WeightPair

_MOST_DESCRIBED = 4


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
