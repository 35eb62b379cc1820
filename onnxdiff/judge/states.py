"""What the forward pass has found out about each region, and what follows for the values that the user observes."""

from dataclasses import dataclass, field, replace

from onnxdiff.core.mode import READ, output_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, Observation, RegionResult
from onnxdiff.core.result import CALLS, observed
from onnxdiff.judge.model_pair import ModelPair


@dataclass
class RegionStates:
    """What is known of each region, by its index."""

    agreeing: dict[int, bool] = field(default_factory=dict)
    """For every region that was evaluated."""
    excess: dict[int, float] = field(default_factory=dict)
    unjudged: dict[int, str] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)
    loose: set[int] = field(default_factory=set)
    """Those with a bound too wide to mean much."""
    doubts: dict[int, str] = field(default_factory=dict)
    """Those of the unjudged that may hide a difference."""
    merged: list[set[int]] = field(default_factory=list)
    """Groups that differ inside and agree as a whole."""
    faults: dict[int, Finding] = field(default_factory=dict)


def observations(models: ModelPair, states: RegionStates, *, differing: bool) -> tuple[Observation, ...]:
    """Each output is what the regions that lead to it make it."""
    found: dict[int, Observation] = {}
    for region in models.regions:
        before = [found[source] for source in region.sources]
        doubt = next(filter(None, [states.doubts.get(region.index), *(each.doubt for each in before)]), None)
        differs = differing or region.index in states.faults or any(each.status == "differs" for each in before)
        found[region.index] = Observation(
            "output", "", "differs" if differs else "unknown" if doubt else "agrees", doubt
        )
        if region.index in states.ignored and found[region.index].status == "agrees":
            found[region.index] = Observation("output", "", "waived")
    entries = [
        replace(
            found[region.index], kind="readout" if pair.path.startswith(READ) else "output", name=output_name(pair.path)
        )
        for pair, region in models.ends()
    ]
    judged = [r for r in models.regions if not r.is_input and r.index not in states.ignored]
    if not judged and (states.ignored or not entries):
        entries += observed(CALLS, doubt="no call was judged").observations
    return tuple(entries)


def without_fault_behind(models: ModelPair, states: RegionStates) -> set[int]:
    """The regions whose recorded values can only be apart by rounding."""
    merged = {index for group in states.merged for index in group}
    clean: set[int] = set()
    for region in models.regions:
        random = any(call.random for side in SIDES for call in region.subgraph(side).calls)
        known = region.index in states.agreeing and region.index not in states.faults and not random
        if known and clean.issuperset(region.sources):
            clean.add(region.index)
    return clean - merged


def region_result(region: Region, states: RegionStates, gap: float | None) -> RegionResult:
    a, b = (tuple(call.place for call in region.subgraph(side).calls) for side in SIDES)
    measured = RegionResult(a, b, "rounding", states.excess.get(region.index), gap)
    if fault := states.faults.get(region.index):
        return replace(measured, result=fault.cause)
    if region.index in states.unjudged:
        return replace(measured, result="not judged", reason=states.unjudged[region.index])
    return replace(measured, result="ignored") if region.index in states.ignored else measured
