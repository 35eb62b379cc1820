"""Find differences that later calls cancel, where the sides only spell one thing differently."""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.fresh_inputs import FreshInputs
from onnxdiff.judge.jumps import at_jump
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.reference import tolerances

_MOST_REGIONS = 12
_MOST_FAILURES = 3


class CancellationSearch:
    """An attempt costs a dozen regions in float64, so a difference that every block repeats is not tried in each."""

    def __init__(self, models: ModelPair, agreeing: Mapping[int, bool], fresh: FreshInputs) -> None:
        self._models, self._agreeing, self._fresh = models, agreeing, fresh
        self._failures: Counter[Hashable] = Counter()
        self.hidden: set[int] = set()
        """The regions whose difference goes away on this input only."""

    def cancelling(self, region: Region, setup: Setup) -> set[int]:
        nearby = [region, *(self._models.regions[index] for index in self._models.readers[region.index])]
        spelling = [(side, call.place.op) for near in nearby for side in SIDES for call in near.subgraph(side).calls]
        key = tuple(spelling), bool(self._models.unequal_weights(region))
        if self._failures[key] >= _MOST_FAILURES:
            return set()
        merged = cancelling(self._models, region, self._agreeing, setup)
        if merged and not (merged := self._on_fresh_inputs(region, merged, setup)):
            self.hidden.add(region.index)
        self._failures[key] = 0 if merged else self._failures[key] + 1
        return merged

    def _on_fresh_inputs(self, region: Region, merged: set[int], setup: Setup) -> set[int]:
        """An argmax, a threshold, a mask or a zero gain hides a difference. It does not cancel it."""
        models = self._models
        try:
            for fresh in (replace(each, values=setup.values) for each in self._fresh.setups):
                if models.compare(region, fresh).agrees:
                    continue
                if not (again := cancelling(models, region, self._agreeing, fresh)):
                    return set()
                merged = merged | again
            ends = [index for index in merged if merged.isdisjoint(models.readers[index])]
            if unmasked := self._fresh.with_masks_inverted(region, merged):
                for end, a, b in models.through(merged, replace(unmasked, values=setup.values)):
                    if end.index in ends and not models.outcome(end, a, b).agrees:
                        return set()
            paths = ([index for index in merged if index <= end] for end in ends)
            return merged if all(at_jump(models, path, self._fresh) == "agrees" for path in paths) else set()
        except NotEvaluable:
            return set()


def cancelling(models: ModelPair, start: Region, agreeing: Mapping[int, bool], setup: Setup) -> set[int]:
    """The regions across which a difference goes away on every path, or none if it does not.

    Bounds widen from call to call, so fitting within one is not enough: a small fault would outlast it unseen. The
    difference must collapse within one region. Unless a second difference makes up for it, it must vanish outright,
    so that a faulty branch which is merely scaled down stays a fault.
    """
    carried = dict(setup.carried)
    gaps: dict[int, float] = {}
    merged: set[int] = set()
    waiting = [start.index]
    while waiting:
        region = models.regions[heapq.heappop(waiting)]
        if region.index in merged:
            continue
        merged.add(region.index)
        if len(merged) > _MOST_REGIONS or region.index not in agreeing:
            return set()
        try:
            a, b = (models.result(region, side, replace(setup, carried=carried)) for side in SIDES)
        except NotEvaluable:
            return set()
        outcome = models.outcome(region, a, b)
        incoming = max((gaps.get(source, 0.0) for source in region.sources), default=0.0)
        if region is not start and outcome.agrees and outcome.relative <= tolerances.COLLAPSE * incoming:
            compensated = not all(agreeing[index] for index in merged - {start.index})
            if compensated or outcome.relative <= tolerances.CANCELLED + 4 * models.compare(region, setup).relative:
                continue
        if region.output is not None or not models.readers[region.index] or _is_output(models, region):
            return set()
        carried["a", region.index], carried["b", region.index] = a, b
        gaps[region.index] = outcome.relative
        for reader in models.readers[region.index]:
            heapq.heappush(waiting, reader)
    return merged


def _is_output(models: ModelPair, region: Region) -> bool:
    return region.a.output in models.graphs["a"].outputs and region.b.output in models.graphs["b"].outputs
