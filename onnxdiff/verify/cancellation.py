"""Find differences that later calls cancel, where the sides only spell one thing differently."""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

from onnxdiff.core.claims import Agrees, Status, Unknown
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.evaluation.evaluator import Method
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.verify.changes import Carried
from onnxdiff.verify.experiment import Experiment, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.jumps import at_jump
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import outcome_of
from onnxdiff.verify.witnesses import Cancelled

_MOST_REGIONS = 12
_MOST_FAILURES = 3


class CancellationSearch:
    """An attempt costs a dozen regions in float64, so a difference that every block repeats is not tried in each."""

    def __init__(self, fresh: FreshExperiments, agreeing: Mapping[int, bool]) -> None:
        self._models, self._agreeing, self._fresh = fresh.models, agreeing, fresh
        self._failures: Counter[Hashable] = Counter()
        self.hidden: set[int] = set()
        """The regions whose difference goes away on this input only."""

    def claims(self, experiment: Experiment, region: Region) -> dict[int, Status]:
        """One for each region of the group across which this one's difference cancels. None if it does not."""
        nearby = [region, *(self._models.regions[index] for index in self._models.readers[region.index])]
        spelling = [(side, call.place.op) for near in nearby for side in SIDES for call in near.subgraph(side).calls]
        key = tuple(spelling), bool(self._models.unequal_weights(region))
        if self._failures[key] >= _MOST_FAILURES:
            return {}
        self._failures[key] += 1
        if not (here := attempt(cancelling, experiment, region, self._agreeing)):
            return {}
        group = attempt(self._on_fresh_values, experiment.method, region, here)
        if isinstance(group, Unknown):
            return dict.fromkeys(here, Unknown(f"it differs, and may or may not cancel later: {group.reason}"))
        if not group:
            self.hidden.add(region.index)
            return {}
        self._failures[key] = 0
        agrees = Agrees("the difference cancels, on fresh values too")
        witness = Cancelled(experiment, region, frozenset(group))
        return {**dict.fromkeys(group, agrees), region.index: replace(agrees, witness=witness)}

    def _on_fresh_values(self, method: Method, region: Region, group: set[int]) -> set[int] | Unknown:
        """An argmax, a threshold, a mask or a zero gain hides a difference. It does not cancel it."""
        models, experiments = self._models, [each.by(method) for each in self._fresh.experiments]
        for experiment in experiments:
            if experiment.compare(region).agrees:
                continue
            if not (again := cancelling(experiment, region, self._agreeing)):
                return set()
            group = group | again
        ends = [index for index in group if group.isdisjoint(models.readers[index])]
        if unmasked := self._fresh.with_masks_inverted(region, group):
            for end, a, b in unmasked.by(method).through(group):
                if end.index in ends and not outcome_of(models, end, a, b).agrees:
                    return set()
        paths = ([index for index in group if index <= end] for end in ends)
        if not all(at_jump(self._fresh, path) == "agrees" for path in paths):
            return set()
        regions = [models.regions[index] for index in group]
        if self._fresh.should_vary(regions) and not any(each.varies(regions) for each in experiments):
            return Unknown("fresh inputs change nothing that enters it")
        return group


def cancelling(experiment: Experiment, start: Region, agreeing: Mapping[int, bool]) -> set[int]:
    """The regions across which a difference goes away on every path, or none if it does not.

    Bounds widen from call to call, so fitting within one is not enough: a small fault would outlast it unseen. The
    difference must collapse within one region. Unless a second difference makes up for it, it must vanish outright,
    so that a faulty branch which is merely scaled down stays a fault.
    """
    models, carried = experiment.models, dict[tuple[SideName, int], Bounded]()
    going_on = experiment.changed(Carried(carried))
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
        a, b = (going_on.result(region, side) for side in SIDES)
        outcome = outcome_of(models, region, a, b)
        incoming = max((gaps.get(source, 0.0) for source in region.sources), default=0.0)
        if region is not start and outcome.agrees and outcome.relative <= tolerances.COLLAPSE * incoming:
            compensated = not all(agreeing[index] for index in merged - {start.index})
            if compensated or outcome.relative <= tolerances.CANCELLED + 4 * experiment.compare(region).relative:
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
