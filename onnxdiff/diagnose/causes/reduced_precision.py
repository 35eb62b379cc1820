"""Detect reduced precision in a call that has no audit, by emulating it on the other side."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.reference import tolerances
from onnxdiff.reference.emulation import can_emulate, emulations
from onnxdiff.reference.formats import FORMAT_NAMES
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.changes import Emulated
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.outcome import outcome_of


def recognise(context: RegionContext) -> Explanation | None:
    """For the side whose result is what the other side's calls give in a narrower format."""
    models, region = context.models, context.region
    if context.witness.divergence.relative > tolerances.BEYOND_PRECISION or context.fix:
        return None
    for side in SIDES:
        own, other = models.computing(region, side), models.computing(region, opposite(side))
        products = [call for call in other if call.fragment and can_emulate(call.fragment)]
        if own and products and (precision := attempt(_reproducing, context, side)):
            call = next((call for call in own if call.fragment and can_emulate(call.fragment)), own[-1])
            places = {side: call.place, opposite(side): place_of(products[0])}
            return Explanation(
                sentence(f"{models.name(side)} ran {short_name(call.place.op)} in {FORMAT_NAMES[precision]}."),
                places["a"],
                places["b"],
                cause="precision",
                side=side,
                fix=models.sides[side].framework.full_precision(products[0].place.op, precision),
                kind=f"{side} {call.place.op} {precision}",
            )
    return None


def _reproducing(context: RegionContext, side: SideName) -> str | None:
    models, region, before = context.models, context.region, context.witness.divergence
    own, afters = context.experiment.result(region, side), {}
    for precision in emulations([c.fragment for c in region.subgraph(opposite(side)).calls if c.fragment]):
        emulated = context.experiment.changed(Emulated(precision)).result(region, opposite(side))
        afters[precision] = outcome_of(models, region, *((own, emulated) if side == "a" else (emulated, own)))
    close = [
        emulation.format
        for emulation, after in afters.items()
        if after.agrees and after.relative * tolerances.EMULATION_GAIN <= before.relative
    ]
    # TF32 and float16 have the same precision, so only a cast can tell them apart.
    types = {
        models.sides[side].capture.values[name].dtype for call in region.subgraph(side).calls for name in call.outputs
    }
    return next((name for name in close if name in types), close[0] if close else None)
