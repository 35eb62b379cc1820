"""Compare two results that move in steps, such as labels, where they jump.

Two such results are equal on nearly every input. So this closes in on an input at which B's result jumps, by halving
the way between two fresh ones. Sides that compute the same jump at the same point, up to rounded constants.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real
from onnxdiff.core.draws import FILL
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.changes import Carried, OtherValues
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.outcome import outcome_of

_HALVINGS = 22
_REACHES = (1.0, -1.0, 4.0, -4.0, 32.0, -32.0)
_NUDGE = 2.0**-16
_STARTS, _MOST_STARTS = 2, 8


def at_jump(fresh: FreshExperiments, indices: Collection[int]) -> Experiment | Literal["agrees", "constant", "partial"]:
    """An experiment in which the last of these regions differs.

    Without one, "constant" says that its result never moved, and "partial" that its operands differ at fixed positions,
    which the jumps that were tried need not involve, or by too little for a jump to show.
    """
    line = _Line(fresh, indices)
    if not line.varying:
        return "agrees"
    for start in range(_MOST_STARTS):
        # One jump involves two scores, and a slight gap often moves both alike. So such a gap gets more jumps.
        if start == _STARTS and not line.is_faint(tolerances.RESOLVED**2):
            break
        first = line.result_at(start, 0.0)
        if is_float(first.dtype) and _changed(first, line.result_at(start, _NUDGE)).mean() > tolerances.MOSTLY:
            return "agrees"  # It moves smoothly, and the fresh inputs have shown all there is.
        if (found := _first_move(line, start, first)) is None:
            if start < _STARTS or line.differing:
                return line.differing or "constant"
            continue
        far, changed = found
        near, element = 0.0, np.flatnonzero(changed)[-(start % 2)]
        for _ in range(_HALVINGS):
            if line.differing:
                break
            middle = (near + far) / 2
            same = not _changed(first, line.result_at(start, middle))[element]
            near, far = (middle, far) if same else (near, middle)
        if line.differing:
            return line.differing
    return "partial" if line.is_faint(tolerances.RESOLVED) or line.differs_by_position() else "agrees"


def _changed(first: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Which elements of the first result, flattened. Another size, as when a filter keeps other rows, changes all."""
    if first.shape != other.shape:
        return np.ones(max(first.size, 1), bool)
    return np.ravel(gap(first, other) > 0) if first.size else np.zeros(1, bool)


def _first_move(line: "_Line", start: int, first: np.ndarray) -> tuple[float, np.ndarray] | None:
    """The nearest reach at which the result has changed, and the elements that have."""
    failure = None
    for reach in _REACHES:
        result = attempt(line.result_at, start, reach)
        if isinstance(result, Failed):  # Far out, a filter may keep nothing. Another reach serves as well.
            failure = result
        elif (changed := _changed(first, result)).any():
            return reach, changed
    if failure is not None:
        raise NotEvaluable(failure.reason)
    return None


class _Line:
    """The regions, on inputs along the line through two fresh ones."""

    def __init__(self, fresh: FreshExperiments, indices: Collection[int]) -> None:
        self._models = models = fresh.models
        self._charge = fresh.charge
        self._experiment = self._latest = fresh.experiments[0]
        self._regions = [models.regions[index] for index in sorted(indices)]
        sources = {source for region in self._regions for source in region.sources}
        self._ends = first, second = [{source: values[source] for source in sources} for values in fresh.values]
        self._carried: dict[tuple[SideName, int], Bounded] = {}
        self._touched: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((), bool))
        """For each operand of the last region, as B arranges it, where the sides have differed."""
        self._sums: dict[int, tuple[float, float]] = {}
        """For each of those operands, of its gaps and of its bounds on the first input."""
        self.varying = [
            x
            for x in sources
            if is_float(first[x].dtype) and np.isfinite(first[x]).all() and (first[x] != second[x]).any()
        ]
        self.differing: Experiment | None = None

    def result_at(self, start: int, share: float) -> np.ndarray:
        """B's result, at this share of the way from one end to the other. Later starts lie further out."""
        self._charge(self._regions)
        here, there = self._ends[start % 2], self._ends[1 - start % 2]
        share -= start // 2
        mixed = {
            x: np.asarray(real(here[x]) + share * (real(there[x]) - real(here[x]))).astype(here[x].dtype)
            for x in self.varying
        }
        experiment, last = self._experiment.changed(OtherValues(here | mixed)), self._regions[-1]
        self._carried = {}
        self._latest = experiment.changed(Carried(self._carried))
        for region in self._regions:
            a, b = (self._latest.result(region, side) for side in SIDES)
            if region is not last:
                self._carry(region, a, b)
        if not (self.differing or outcome_of(self._models, last, a, b).agrees):
            self.differing = experiment
        return np.asarray(b.value)

    def is_faint(self, times: float) -> bool:
        """Whether the gaps before the last region are less than so many times their bounds."""
        return bool(self._sums) and all(gaps < times * bounds for gaps, bounds in self._sums.values())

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
            here = self._latest.changed(Carried({("b", index): moved}))
            if _changed(result, here.result(self._regions[-1], "b").value).any():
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
                self._sums.setdefault(region.index, (np.sum(gaps, where=shown), np.sum(bounds, where=shown)))
        self._carried["a", region.index], self._carried["b", region.index] = a, b
