"""Detect reduced precision in a call that has no audit, by emulating it on the other side."""

from dataclasses import replace

from onnxdiff.core.operations import short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import place_of
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.emulation import can_emulate, emulations
from onnxdiff.reference.formats import FORMAT_NAMES


def emulated_finding(models: ModelPair, region: Region, outcome: Outcome, setup: Setup) -> Finding | None:
    """A finding for the side whose result is what the other side's calls give in a narrower format."""
    if outcome.relative > tolerances.BEYOND_PRECISION:
        return None
    for side in SIDES:
        own, other = models.computing(region, side), models.computing(region, opposite(side))
        products = [call for call in other if call.fragment and can_emulate(call.fragment)]
        if own and products and (precision := _reproducing(models, region, side, outcome, setup)):
            call = next((call for call in own if call.fragment and can_emulate(call.fragment)), own[-1])
            places = {side: call.place, opposite(side): place_of(products[0])}
            return Finding(
                "precision",
                sentence(f"{models.name(side)} ran {short_name(call.place.op)} in {FORMAT_NAMES[precision]}."),
                places["a"],
                places["b"],
                side=side,
                fix=models.sides[side].framework.full_precision(products[0].place.op, precision),
                evidence=outcome.evidence,
                kind=f"{side} {call.place.op} {precision}",
                region=region.index,
            )
    return None


def _reproducing(models: ModelPair, region: Region, side: SideName, before: Outcome, setup: Setup) -> str | None:
    try:
        own = models.result(region, side, setup)
        afters = {}
        for precision in emulations([c.fragment for c in region.subgraph(opposite(side)).calls if c.fragment]):
            emulated = models.result(region, opposite(side), replace(setup, emulated=precision))
            afters[precision] = models.outcome(region, *((own, emulated) if side == "a" else (emulated, own)))
    except NotEvaluable:
        return None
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
