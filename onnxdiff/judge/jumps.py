"""Compare two results that move in steps, such as labels, where they jump.

Two such results are equal on nearly every input. So this closes in on an input at which B's result jumps, by halving
the way between two fresh ones. Sides that compute the same jump at the same point, up to rounded constants.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.judge.fresh_inputs import FILL, FreshInputs
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.sampling import element_sizes

_HALVINGS = 22
_REACHES = (1.0, -1.0, 4.0, -4.0, 32.0, -32.0)
_NUDGE = 2.0**-16


def at_jump(
    models: ModelPair, indices: Collection[int], fresh: FreshInputs
) -> Setup | Literal["agrees", "constant", "partial"]:
    """A setup on which the last of these regions differs.

    Without one, "constant" says that its result never moved, and "partial" that its operands differ at fixed positions,
    which the jumps that were tried need not involve, or by too little for a jump to show.
    """
    line = _Line(models, indices, fresh)
    if not line.varying:
        return "agrees"
    for start in (0, 1):
        first = line.result_at(start, 0.0)
        if is_float(first.dtype) and (gap(line.result_at(start, _NUDGE), first) > 0).mean() > tolerances.MOSTLY:
            return "agrees"  # It moves smoothly, and the fresh inputs have shown all there is.
        moved = ((reach, gap(line.result_at(start, reach), first) > 0) for reach in _REACHES)
        far, changed = next(((reach, mask) for reach, mask in moved if mask.any()), (0.0, None))
        if changed is None:
            return line.differing or "constant"
        near, element = 0.0, np.flatnonzero(changed)[-start]
        for _ in range(_HALVINGS):
            if line.differing:
                break
            middle = (near + far) / 2
            same = line.result_at(start, middle).flat[element] == first.flat[element]
            near, far = (middle, far) if same else (near, middle)
        if line.differing:
            return line.differing
    return "partial" if line.is_faint() or line.differs_by_position() else "agrees"


class _Line:
    """The regions, on inputs along the line through two fresh ones."""

    def __init__(self, models: ModelPair, indices: Collection[int], fresh: FreshInputs) -> None:
        self._models = models
        self._setup = self._latest = fresh.setups[0]
        self._regions = [models.regions[index] for index in sorted(indices)]
        sources = {source for region in self._regions for source in region.sources}
        self._ends = first, second = [{source: each.substitutes[source] for source in sources} for each in fresh.setups]
        self._carried: dict[tuple[SideName, int], Bounded] = {}
        self._touched: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((), bool))
        """For each operand of the last region, as B arranges it, where the sides have differed."""
        self._faint: dict[int, bool] = {}
        """For each of those operands, whether its gap on the first input was hardly more than its bounds."""
        self.varying = [
            x
            for x in sources
            if is_float(first[x].dtype) and np.isfinite(first[x]).all() and (first[x] != second[x]).any()
        ]
        self.differing: Setup | None = None

    def result_at(self, start: int, share: float) -> np.ndarray:
        """B's result, at this share of the way from one end to the other."""
        here, there = self._ends[start], self._ends[1 - start]
        mixed = {
            x: np.asarray(real(here[x]) + share * (real(there[x]) - real(here[x]))).astype(here[x].dtype)
            for x in self.varying
        }
        setup, last = replace(self._setup, substitutes=here | mixed), self._regions[-1]
        self._carried = dict(setup.carried)
        self._latest = replace(setup, carried=self._carried)
        for region in self._regions:
            a, b = (self._models.result(region, side, self._latest) for side in SIDES)
            if region is not last:
                self._carry(region, a, b)
        if not (self.differing or self._models.outcome(last, a, b).agrees):
            self.differing = setup
        return np.asarray(b.value)

    def is_faint(self) -> bool:
        return bool(self._faint) and all(self._faint.values())

    def differs_by_position(self) -> bool:
        """A step cancels a function of the values, such as a softmax. It cannot cancel a change to one class."""
        if all(mask.all() or not mask.any() for mask in self._touched.values()):
            return False
        for reach in _REACHES[::-1]:  # A ReLU changes some elements only, but others on other inputs.
            result = self.result_at(0, reach)
        partial = [(index, mask) for index, mask in self._touched.items() if mask.any() and not mask.all()]
        return any(self._counts(index, mask, result) for index, mask in partial)

    def _counts(self, index: int, mask: np.ndarray, result: np.ndarray) -> bool:
        """False for elements that the last region drops."""
        value = self._carried["b", index].value
        for sign in (1, -1):
            moved = Bounded(np.where(mask, sign * _REACHES[-2] * element_sizes(value).max(), value))
            here = replace(self._latest, carried=self._carried | {("b", index): moved})
            if gap(self._models.result(self._regions[-1], "b", here).value, result).any():
                return True
        return False

    def _carry(self, region: Region, a: Bounded, b: Bounded) -> None:
        """Bounds widen from region to region, and a wide one excuses any label near a jump. So they are capped."""
        if is_float(a.value.dtype) and is_float(b.value.dtype):
            room = tolerances.ORDINARY * self._models.unit(region)
            a, b = (Bounded(x.value, np.minimum(x.radius, room * element_sizes(x.value))) for x in (a, b))
            if region.index in self._regions[-1].sources and a.shape == region.layout.shape:
                own = a.rearranged(lambda array: region.layout.to_b(array, b.shape))
                gaps, shown = gap(own.value, b.value), np.maximum(own.value, b.value) > FILL
                bounds = own.radius + b.radius + tolerances.CANCELLED * element_sizes(b.value)
                self._touched[region.index] = self._touched[region.index] | ((gaps > bounds) & shown)
                faint = np.sum(gaps, where=shown) < tolerances.RESOLVED * np.sum(bounds, where=shown)
                self._faint.setdefault(region.index, bool(faint))
        self._carried["a", region.index], self._carried["b", region.index] = a, b
