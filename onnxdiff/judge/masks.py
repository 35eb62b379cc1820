"""Detect a boolean mask that means the opposite on the two sides."""

from dataclasses import replace

from onnxdiff.core.regions import Region
from onnxdiff.core.report import Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import AlignedCalls, place_of
from onnxdiff.judge.cancellation import cancelling
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.reference.bounded import exact


def inverted_mask_finding(
    models: ModelPair, region: Region, aligned: AlignedCalls, outcome: Outcome, setup: Setup
) -> Finding | None:
    for source in set(region.a.feeds.values()):
        mask = models.feed(source, "a", setup)
        if mask.dtype == bool:
            inverted = replace(setup, carried={("a", source): exact(~mask)})
            if _agrees(models, region, inverted):
                a, b = aligned.suspects()
                return Finding(
                    "definition",
                    "The boolean mask means the opposite on the two sides: where one keeps a position, the other "
                    "hides it.",
                    place_of(a),
                    place_of(b),
                    fix=f"Invert the mask for {models.name('a')}: pass ~mask.",
                    verified=True,
                    evidence=outcome.evidence,
                    kind="inverted mask",
                    region=region.index,
                )
    return None


def _agrees(models: ModelPair, region: Region, setup: Setup) -> bool:
    """A mask of -1e9 and one of -inf only agree after the softmax."""
    try:
        here = models.compare(region, replace(setup, values="native")).agrees
    except NotEvaluable:
        return False
    return here or bool(cancelling(models, region, dict.fromkeys(range(len(models.regions)), True), setup))
