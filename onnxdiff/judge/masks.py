"""A mask that means the opposite on the two sides, as True does in their attention layers."""

from dataclasses import replace

from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import Bench, Outcome, Setup
from onnxdiff.judge.blame import Lineup, place_of
from onnxdiff.judge.merging import cancelling
from onnxdiff.match.regions import Region
from onnxdiff.reference.bounded import exact
from onnxdiff.report.model import Finding


def inverted_mask_finding(
    bench: Bench, region: Region, lineup: Lineup, outcome: Outcome, setup: Setup
) -> Finding | None:
    for source in set(region.a.feeds.values()):
        mask = bench.feed(source, "a", setup)
        if mask.dtype == bool:
            inverted = replace(setup, carried={("a", source): exact(~mask)})
            if _agrees(bench, region, inverted):
                a, b = lineup.suspects()
                return Finding(
                    "definition",
                    "The boolean mask means the opposite on the two sides: where one keeps a position, the other "
                    "hides it.",
                    place_of(a),
                    place_of(b),
                    fix=f"Invert the mask for {bench.name('a')}: pass ~mask.",
                    verified=True,
                    evidence=outcome.evidence,
                    kind="inverted mask",
                    region=region.index,
                )
    return None


def _agrees(bench: Bench, region: Region, setup: Setup) -> bool:
    """A mask of -1e9 and one of -inf only agree after the softmax."""
    try:
        here = bench.compare(region, replace(setup, values="native")).agrees
    except NotEvaluable:
        return False
    return here or bool(cancelling(bench, region, dict.fromkeys(range(len(bench.regions)), True), setup))
