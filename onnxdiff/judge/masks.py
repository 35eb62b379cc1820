"""Detect a mask that means the opposite on the two sides, and rows that a mask hides entirely."""

from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import AlignedCalls, place_of
from onnxdiff.judge.cancellation import cancelling
from onnxdiff.judge.fresh_inputs import FILL
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact

MASKED_ROWS = "fully masked rows"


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


def masked_rows_finding(models: ModelPair, region: Region, outcome: Outcome) -> Finding | None:
    """For an attention that differs in no more rows than it has with every position masked."""
    calls = {side: [call for call in region.subgraph(side).calls if _attends(call)] for side in SIDES}
    if not all(calls.values()) or outcome.deviation is None:
        return None
    operands = (
        models.sides[side].capture.tensors[name] for side in SIDES for call in calls[side] for name in call.inputs
    )
    share = max(map(_fully_masked, operands))
    if not 0 < outcome.deviation.share <= share * (1 + tolerances.PARTED):
        return None
    a, b = (calls[side][-1] for side in SIDES)
    return Finding(
        "definition",
        f"The two sides treat a row in which every position is masked in other ways, and {share:.0%} of the rows here "
        "are such, as left padding makes them. A finite fill value gives the mean of the values there, and a boolean "
        "mask or -inf gives 0 or NaN.",
        a.place,
        b.place,
        fix="Keep those rows out of the loss and the outputs, or unmask them alike on both sides, or pad on the right.",
        evidence=outcome.evidence,
        kind=MASKED_ROWS,
        region=region.index,
    )


def _attends(call: Call) -> bool:
    return any(word in label(call.place.op) for word in ("softmax", "attention"))


def _fully_masked(array: np.ndarray) -> float:
    """The share of rows."""
    if array.ndim < 2 or not array.size or not (array.dtype == bool or is_float(array.dtype)):
        return 0.0
    return float((~array if array.dtype == bool else array < FILL).all(-1).mean())
