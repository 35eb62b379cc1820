"""Search for the plan that reproduces the observed output, in a number of runs that is linear in the layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import log, sqrt
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import rms
from onnxdiff.core.place import Place
from onnxdiff.explaining.chance import LEAST_GAIN, beats_chance, stays_possible
from onnxdiff.explaining.modes import FAMILIES, ReducedPrecision
from onnxdiff.explaining.network import Plan
from onnxdiff.explaining.residuals import Residuals, log_size
from onnxdiff.explaining.responses import Responses, measure

_TRIED_A_STEP = 8  # layers whose switching is tried by a real run; the linear model picks them
_EXPANSIONS = 8
_ODDS_TO_NAME = log(100)
_ODDS_TO_CLEAR = log(1000)  # a layer that is wrongly cleared is the worse mistake
_UNEVEN = log(20)
_OUT_OF_REACH = log(100)  # no choice of layers gives a gap this much larger than all of them do


@dataclass(frozen=True)
class Explanation:
    result: Literal["rounding", "precision", "unconfirmed", "unexplained"]
    """`unconfirmed`: the gap has a size that rounding or the plan could give, and nothing more can be said."""
    plan: Plan
    undecided: tuple[Place, ...] = ()
    """Layers, in the plan or not, whose part is too faint to tell."""


def find_explanation(residuals: Residuals, progress: Callable[[str], None]) -> Explanation:
    if residuals.fits({}, in_place=True):
        return Explanation("rounding", {})
    search = _Search(residuals)
    plan: Plan = {}
    tried = []
    # The second round finds a finer format beside a coarser one, whose error hid it in the first.
    for family in FAMILIES * 2 if residuals.network.layers else ():
        if (family, plan) in tried:
            continue
        progress(f"Emulating {family[0].format} layer by layer")
        found = search.improved(plan, family)
        if search.explains(found):
            found = search.pruned(found)
            return Explanation("precision", found, search.undecided(found))
        plan = found if beats_chance(residuals, found) else plan
        tried.append((family, plan))
    if residuals.fits({}):
        return Explanation("unconfirmed", {})
    for family in FAMILIES:
        if stays_possible(residuals, guess := dict.fromkeys(residuals.network.layers, family[0])):
            return Explanation("unconfirmed", guess)
    return Explanation("unexplained", plan)


class _Search:
    def __init__(self, residuals: Residuals) -> None:
        self._residuals = residuals
        self._layers = residuals.network.layers
        self._responses: dict[ReducedPrecision, Responses] = {}

    @property
    def _luck(self) -> float:
        """How much a score can gain only because a change upstream has drawn the roundings after it anew."""
        return 0.05 + 4 / sqrt(self._residuals.freedom)

    def improved(self, plan: Plan, family: Sequence[ReducedPrecision]) -> Plan:
        residuals = self._residuals
        reach = residuals.effect(dict.fromkeys(self._layers, family[0]))
        if residuals.score(plan) > log_size(reach) + _OUT_OF_REACH and reach.any() and not _is_uneven(reach):
            return plan
        responses = self._measured(family[0])
        kept = {layer: mode for layer, mode in plan.items() if mode not in family}
        chosen = responses.chosen(residuals.residual(kept))
        best, settled = plan, False
        for mode in family:
            starts = [best, {layer: mode if old in family else old for layer, old in best.items()}]
            if settled and not self._is_closer(best, starts[1]):
                continue
            linear, everywhere = ({**dict.fromkeys(layers, mode), **kept} for layers in (chosen, self._layers))
            found = self._descended(self._best([*starts, linear, everywhere]), mode, responses)
            found = self._better(found, self._explored(found, mode, responses))
            # Where no run can tell them apart, the linear model's choice is the one that luck has no part in.
            if self.explains(linear):
                found = self._better(linear, found)
            best = self._better(best, found)
            settled = self.explains(best)
        return best

    def explains(self, plan: Plan) -> bool:
        return beats_chance(self._residuals, plan) and self._residuals.fits(plan)

    def pruned(self, plan: Plan) -> Plan:
        """Without the layers that change nothing, or next to nothing."""
        residuals = self._residuals
        residuals.network.anchor(plan)
        for layer in reversed([layer for layer in self._layers if layer in plan]):
            rest = _switched(plan, layer, None)
            if rms(residuals.residual(rest) - residuals.residual(plan)) < 0.1:
                plan = rest
        return plan

    def undecided(self, plan: Plan) -> tuple[Place, ...]:
        residuals, modes = self._residuals, list(plan.values())
        usual = max(modes, key=modes.count)
        family = next(family for family in FAMILIES if usual in family)
        others = {layer: mode for layer, mode in plan.items() if mode not in family}
        evidence = self._measured(family[0]).evidence(residuals.residual(others), plan, residuals.freedom)
        residuals.network.anchor(plan)

        def is_open(layer: Place) -> bool:
            if layer not in others and evidence[layer] > (_ODDS_TO_NAME if layer in plan else _ODDS_TO_CLEAR):
                return False
            other = _switched(plan, layer, None if layer in plan else usual)
            if (residuals.output(other) == residuals.output(plan)).all():
                return False
            if residuals.gain(other, plan) > self._luck + LEAST_GAIN:
                return False
            return len(self._layers) > _TRIED_A_STEP or residuals.fits(other)

        return tuple(filter(is_open, self._layers))

    def _measured(self, mode: ReducedPrecision) -> Responses:
        if mode not in self._responses:
            self._responses[mode] = measure(self._residuals, mode)
        return self._responses[mode]

    def _better(self, old: Plan, new: Plan) -> Plan:
        if self.explains(old):
            return new if self._is_closer(old, new) and self.explains(new) else old
        return new if self._is_closer(old, new) or self.explains(new) else old

    def _is_closer(self, old: Plan, new: Plan) -> bool:
        return self._residuals.gain(old, new) > self._luck and self._residuals.score(new) < self._residuals.score(old)

    def _best(self, plans: Sequence[Plan]) -> Plan:
        """The first that no other beats by more than luck."""
        lowest = min(map(self._residuals.score, plans))
        return next(plan for plan in plans if self._residuals.score(plan) <= lowest + self._luck)

    def _descended(self, plan: Plan, mode: ReducedPrecision, responses: Responses) -> Plan:
        """Switch one layer at a time, while that clearly helps."""
        while True:
            self._residuals.network.anchor(plan)
            nearest = min(self._neighbours(plan, mode, responses), key=self._residuals.score)
            if self._residuals.score(nearest) > self._residuals.score(plan) - self._luck:
                return plan
            plan = nearest

    def _explored(self, plan: Plan, mode: ReducedPrecision, responses: Responses) -> Plan:
        """Best first, and uphill too: before a floor, a right layer may gain nothing until the others are right."""
        residuals = self._residuals
        if len(self._layers) > _TRIED_A_STEP and not _is_uneven(residuals.residual(plan)):
            return plan
        seen = [plan]
        done: list[Plan] = []
        while len(done) < _EXPANSIONS and (waiting := [each for each in seen if each not in done]):
            done.append(min(waiting, key=residuals.score))
            if rms(residuals.residual(done[-1])) < 1:
                break
            residuals.network.anchor(done[-1])
            seen += [each for each in self._neighbours(done[-1], mode, responses) if each not in seen]
        return min(seen, key=residuals.score)

    def _neighbours(self, plan: Plan, mode: ReducedPrecision, responses: Responses) -> Iterator[Plan]:
        for layer in responses.ranked(self._residuals.residual(plan), plan)[:_TRIED_A_STEP]:
            yield from (_switched(plan, layer, new) for new in (None, mode) if plan.get(layer) != new)


def _is_uneven(vector: np.ndarray) -> bool:
    """Whether a few elements hold nearly all of it, as after a jump."""
    return log(rms(vector) + 1) > log_size(vector) + _UNEVEN


def _switched(plan: Plan, layer: Place, mode: ReducedPrecision | None) -> Plan:
    rest = {other: old for other, old in plan.items() if other != layer}
    return {**rest, layer: mode} if mode else rest
