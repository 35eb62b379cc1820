"""Replay a region with one call's arguments or results replaced, and see whether the two sides then agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arguments import IRRELEVANT, SCALARS
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName, opposite
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.verify.alignment import AlignedCalls
from onnxdiff.verify.changes import ByFragment, Formula, OtherArguments, OtherResults
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.outcome import Divergence, Outcome, outcome_of

_MOST_NUMBERS = 4
_FIT_STEPS = 10


@dataclass(frozen=True)
class Fix:
    side: SideName
    call: Call
    arguments: Arguments
    formula: Formula | None = None
    """Computes the call's results in its stead."""


def suggested_fixes(aligned: AlignedCalls, side: SideName) -> Iterator[Fix]:
    """The other side's values for the arguments that differ: each alone, and then all together."""
    for call_pair in aligned.differing:
        corrections = [found for difference in call_pair.differences if (found := difference.correction(side))]
        if len(corrections) > 1:
            corrections.append({name: value for found in corrections for name, value in found.items()})
        yield from (Fix(side, call_pair[side], found) for found in corrections)


def numbers_in(aligned: AlignedCalls, side: SideName) -> list[tuple[Call, str]]:
    """The first few arguments that a fit could move."""
    found = []
    for call in aligned.calls(side):
        for name, value in call.arguments.items():
            scalar = isinstance(value, float) or (type(value) is int and name in SCALARS)
            if scalar and value and np.isfinite(value) and name not in IRRELEVANT:
                found.append((call, name))
    return found[:_MOST_NUMBERS]


class Search:
    """Tries fixes on one region that differs."""

    def __init__(self, experiment: Experiment, region: Region, before: Divergence) -> None:
        self._experiment, self._region, self.before = experiment, region, before
        self._targets: dict[SideName, Bounded] = {}

    def works(self, fix: Fix) -> bool:
        after = self.after(fix)
        if isinstance(after, Failed) or not after.agrees:
            return False
        return after.relative * tolerances.FIX_GAIN <= (self.before.relative if self.before.is_finite else np.inf)

    def after(self, fix: Fix) -> Outcome | Failed:
        return attempt(self._outcome, fix)

    def fitted(self, side: SideName, call: Call, name: str) -> list[Fix]:
        """The number that fits best, in its roundings from the shortest on."""
        value = attempt(self._fit, side, call, name)
        if isinstance(value, Failed):
            return []
        roundings = dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4, 8))
        return [Fix(side, call, {name: rounded}) for rounded in roundings]

    def _outcome(self, fix: Fix) -> Outcome:
        results, region = self._results(fix), self._region
        if not self.before.same_shape and region.layout.keeps_order:
            region = replace(region, layout=Layout.flat(results["b"].value.shape))
        return outcome_of(self._experiment.models, region, results["a"], results["b"])

    def _fit(self, side: SideName, call: Call, name: str) -> float:
        """Secant steps on the number's logarithm."""
        value = float(call.arguments[name])
        previous, step = self._residual(Fix(side, call, {name: value})), 0.5
        for _ in range(_FIT_STEPS):
            value *= float(np.exp(step))
            residual = self._residual(Fix(side, call, {name: value}))
            slope = (residual - previous) / step
            if not slope.any():
                break
            previous, step = residual, float(np.clip(-(slope @ residual) / (slope @ slope), -2, 2))
            if not abs(step) > 1e-7:
                break
        return value

    def _residual(self, fix: Fix) -> np.ndarray:
        results, layout = self._results(fix), self._region.layout
        a, b = results["a"].value, results["b"].value
        if a.shape != layout.shape or a.size != b.size or a.dtype.kind != "f":
            raise NotEvaluable("there is nothing to fit")
        with np.errstate(all="ignore"):
            return np.nan_to_num((a - layout.to_a(b)).ravel(), posinf=0, neginf=0)

    def _results(self, fix: Fix) -> dict[SideName, Bounded]:
        changed = self._experiment.by("bare").changed(OtherArguments(fix.side, fix.call.index, fix.arguments))
        if fix.formula:
            changed = changed.changed(OtherResults(fix.side, fix.call.index, fix.formula))
        other = opposite(fix.side)
        return {fix.side: changed.result(self._region, fix.side), other: self._target(other)}

    def _target(self, side: SideName) -> Bounded:
        """The side that stays as it is. Its bound is doubled, to stand for the other's too."""
        if side not in self._targets:
            experiment, region = self._experiment, self._region
            result = attempt(experiment.by("native").result, region, side)
            if isinstance(result, Failed):  # A capture cannot be replayed, but its audited fragments can stand for it.
                sound = {x.index for x in region.subgraph(side).calls if experiment.models.sides[side].trusts(x)}
                result = experiment.changed(ByFragment(side, sound)).result(region, side)
            self._targets[side] = Bounded(result.value, None if result.error is None else 2 * result.error)
        return self._targets[side]
