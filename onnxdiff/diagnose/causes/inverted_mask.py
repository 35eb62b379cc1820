"""A boolean mask means the opposite on the two sides."""

from onnxdiff.core.regions import Region
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.reference.bounded import exact
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.cancellation import cancelling
from onnxdiff.verify.changes import Carried
from onnxdiff.verify.experiment import Experiment


def recognise(context: RegionContext) -> Explanation | None:
    if inverted_source(context.experiment, context.region) is None:
        return None
    a, b = context.aligned.suspects()
    return Explanation(
        "The boolean mask means the opposite on the two sides: where one keeps a position, the other hides it.",
        place_of(a),
        place_of(b),
        fix=f"Invert the mask for {context.models.name('a')}: pass ~mask.",
        verified=True,
        kind="inverted mask",
    )


def inverted_source(experiment: Experiment, region: Region) -> tuple[int, set[int]] | None:
    """The earlier region whose mask A must invert, and the regions across which the sides then agree.

    A mask of -1e9 and one of -inf agree only after the softmax.
    """
    everywhere = dict.fromkeys(range(len(experiment.models.regions)), True)
    for source in sorted(set(region.a.feeds.values())):
        if (mask := experiment.feed(source, "a")).dtype != bool:
            continue
        inverted = experiment.changed(Carried({("a", source): exact(~mask)}))
        if inverted.by("native").compare(region).agrees:
            return source, {region.index}
        if span := cancelling(inverted, region, everywhere):
            return source, span
    return None
