"""Two attentions treat a row in which every position is masked in other ways."""

from dataclasses import replace

from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.causes import attention
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.masked_rows import attending, masked_share


def recognise(context: RegionContext) -> Explanation | None:
    share = masked_share(context.models, context.region, context.witness.divergence)
    if share is None:
        return None
    if context.experiment.method != "float64" and (inside := attempt(attention.inside, context)):
        return inside  # The other rows may differ too.
    a, b = (attending(context.region, side)[-1] for side in SIDES)
    found = Explanation(
        f"The two sides treat a row in which every position is masked in other ways, and {share:.0%} of the rows here "
        "are such, as left padding makes them. A finite fill value gives the mean of the values there, and a boolean "
        "mask or -inf gives 0 or NaN.",
        a.place,
        b.place,
        fix="Keep those rows out of the loss and the outputs, or unmask them alike on both sides, or pad on the right.",
        kind="fully masked rows",
    )
    if context.differs or context.witness.padding:
        return found
    return replace(found, message=f"{found.message} That does not reach the outputs.")
