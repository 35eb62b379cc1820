"""Whether two sides' gradients differ by more than rounding.

1. Gradients within a few units of their own and their typical size agree.
2. Otherwise both sides run again in float64. If those runs agree, the definitions do, and what parts the sides is
   rounding, unless one side's error is far larger than the other's and outside its own bound.
3. If they do not, or a side cannot run in float64, each side's bound is measured by replays on perturbed inputs.
   A gap that stays in float64 counts however wide that bound is.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxdiff.core.arrays import blocks, gap, is_float, real, rms
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.reference.sampling import element_sizes, typical_size
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.groups import Group, Target

Arrays = Mapping[Hashable, np.ndarray]


@dataclass(frozen=True)
class Apart:
    """A target whose two gradients differ."""

    target: Target
    deviation: Deviation
    imprecise: SideName | None = None
    """The side that departs from its own float64 run, where the two float64 runs agree."""


def disagreements(group: Group, targets: Sequence[Target] | None = None) -> list[Apart]:
    """Raises `NotEvaluable` where the gradients cannot be taken, or rounding leaves nothing of them."""
    return weigh(group, group.targets if targets is None else targets)[0]


def weigh(group: Group, targets: Sequence[Target]) -> tuple[list[Apart], float | None]:
    """The disagreements, and the largest error as a multiple of the bound that decided on it."""
    comparison = _Comparison(group)
    with np.errstate(all="ignore"):
        results = [comparison.of(target) for target in targets]
    return [found for found, _ in results if found], max((excess for _, excess in results), default=None)


class _Comparison:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._bounds: dict[SideName, Mapping[Hashable, Bounded]] = {}
        arrays = [array for each in group.passes.values() for array in each.arrays]
        terms = max((array.size for array in arrays), default=1)
        # Under autocast the operands are float32, and only the results show what the calls compute in.
        stored = {side: group.context.models.sides[side].capture.tensors for side in SIDES}
        results = [stored[side][name] for side in SIDES for call in group.calls(side) for name in call.outputs]
        unit = formats.unit_of([*arrays, *results])
        self._fine = min(
            tolerances.GRADIENT_SCREEN + np.sqrt(terms), tolerances.MOST_GRADIENT_SCREEN
        ) * formats.unit_of([])
        self._screen = max(self._fine, 2 * unit)

    def of(self, target: Target) -> tuple[Apart | None, float]:
        group = self._group
        narrow = {side: group.view(target, side, group.arrived[side]) for side in SIDES}
        if (excess := _excess(narrow["a"], narrow["b"], self._screen)) <= 1:
            return None, excess
        if self._wide is None:
            return self._measured(target, None)
        wide = {side: group.view(target, side, self._wide[side]).astype(np.float64) for side in SIDES}
        noise = {side: rms(narrow[side].astype(np.float64) - wide[side]) for side in SIDES}
        floor = tolerances.NOISE_LEFT * max(noise.values()) + tolerances.SATURATED * self._slope()
        if (excess := _excess(wide["a"], wide["b"], self._fine, floor)) > 1:
            found, excess = self._measured(target, None)
            # At a tie the measured bound is as wide as the gradient. A gap that float64 leaves is no rounding.
            room = max(tolerances.PARTED, self._screen) / 2
            parted = deviation(*(Bounded(x, room * element_sizes(x) + floor) for x in wide.values()))
            if (
                found is None
                and not parted.agrees
                and rms(gap(*map(real, narrow.values()))) * tolerances.SHRINKS > rms(gap(*wide.values()))
            ):
                return Apart(target, parted), parted.excess
            return found, excess
        for side in SIDES:
            other = noise[opposite(side)] + self._screen / tolerances.GRADIENT_SCREEN * rms(wide[side])
            broken = (np.isfinite(wide[side]) & np.isfinite(narrow[opposite(side)]) & np.isnan(narrow[side])).any()
            if broken or noise[side] > tolerances.LOPSIDED * other:
                return self._measured(target, side)
        return None, excess

    @cached_property
    def _wide(self) -> Mapping[SideName, Arrays] | None:
        sides = self._group.context.models.sides
        wide = {}
        for side, each in self._group.passes.items():
            widened = each.on([real(x) if is_float(x.dtype) else x for x in each.arrays])
            if isinstance(found := attempt(sides[side].dense_gradients, widened), Failed):
                return None
            wide[side] = found
        return wide

    def _slope(self) -> float:
        group = self._group
        results = [typical_size(group.context.models.recorded(region, "b")) for region in group.exits]
        operands = [typical_size(x) for x in group.passes["b"].leaves.values() if is_float(x.dtype)]
        return max(results, default=0.0) / (max(operands, default=0.0) or 1.0)

    def _measured(self, target: Target, imprecise: SideName | None) -> tuple[Apart | None, float]:
        found = deviation(self._bounded(target, "a"), self._bounded(target, "b"))
        if found.agrees and found.vacuous > tolerances.MOSTLY and imprecise is None:
            raise NotEvaluable("rounding alone could change it entirely")
        return None if found.agrees else Apart(target, found, imprecise), found.excess

    def _bounded(self, target: Target, side: SideName) -> Bounded:
        group = self._group
        value = group.view(target, side, group.arrived[side]).astype(np.float64)
        if group.arrived[side].keys().isdisjoint(target.keys[side]):
            return Bounded(value)
        if side not in self._bounds:
            self._bounds[side] = group.context.models.sides[side].bounded_gradients(group.passes[side])
        return Bounded(value, group.view(target, side, {key: x.radius for key, x in self._bounds[side].items()}))


def screened(a: np.ndarray, b: np.ndarray, *, linear: bool) -> float:
    """The first test alone, for the large float32 gradients of a real pass. Up to 1 they agree.

    Their channels differ widely in size. A linear call's rounding goes by the large ones, and so would a fault.
    """
    relative = tolerances.MOST_GRADIENT_SCREEN * formats.unit_of([])
    with np.errstate(all="ignore"):
        return _excess(a, b, relative, relative * rms(b) if linear else 0.0)


def _excess(a: np.ndarray, b: np.ndarray, relative: float, floor: float = 0.0) -> float:
    if a.dtype.itemsize < 4 or b.dtype.itemsize < 4:
        a, b = a.astype(np.float32), b.astype(np.float32)
    typical = typical_size(b)
    return max((_largest_ratio(x, y, relative * (np.abs(y) + typical) + floor) for x, y in blocks(a, b)), default=0.0)


def _largest_ratio(a: np.ndarray, b: np.ndarray, bound: np.ndarray) -> float:
    if 0 < bound.min() <= bound.max() < np.inf:
        largest = float((np.abs(a - b) / bound).max())
    else:
        distance = gap(a, b)
        largest = float(
            np.divide(distance, np.where(np.isfinite(bound), bound, 0.0), out=distance, where=distance != 0).max()
        )
    return np.inf if np.isnan(largest) else largest
