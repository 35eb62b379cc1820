"""Search for arguments that make a difference go away, by replaying the region with them.

In turn: the other side's values for arguments that differ, each flag flipped, and each number fitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from onnxdiff.core.arguments import IRRELEVANT
from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import AlignedCalls
from onnxdiff.judge.fresh_inputs import FreshInputs, redrawn
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded

_MOST_FLAGS = 8
_MOST_NUMBERS = 4
_FIT_STEPS = 10


@dataclass(frozen=True)
class Fix:
    side: SideName
    call: Call
    arguments: Arguments

    def __str__(self) -> str:
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.arguments.items())


def find_fix(
    models: ModelPair, region: Region, aligned: AlignedCalls, before: Outcome, setup: Setup, fresh: FreshInputs
) -> Fix | None:
    """One that removes the difference, also on an input that it was not fitted to."""
    search, random = _Search(models, region, before, setup), np.random.default_rng(0)

    def is_verified(fix: Fix) -> bool:
        if not search.works(fix):
            return False
        # Drawing the operands apart is cheap. Only where that breaks a tie between them does B have to run.
        drawn = {source: redrawn(models.feed(source, "b", setup), random) for source in region.sources}
        others = (replace(setup, data="b", substitutes=each) for each in (drawn, fresh.setups[0].substitutes))
        return fix.call.follows_readout or any(_Search(models, region, before, each).works(fix) for each in others)

    # A flag or a number that was found by search gives equal labels too easily.
    searched = is_float(models.recorded(region, "b").dtype) or not setup.substitutes
    proposals = [*suggested_fixes(aligned), *islice(_flipped_flags(aligned), _MOST_FLAGS * searched)]
    # An exported file's attribute is nothing that its user can pass.
    proposals.sort(key=lambda fix: fix.call.place.op.startswith("onnx."))
    if fix := next(filter(is_verified, proposals), None):
        return fix
    numbers = islice(_numbers(aligned), _MOST_NUMBERS if before.deviation and searched else 0)
    return next((fix for number in numbers for fix in search.fitted(*number) if is_verified(fix)), None)


def suggested_fixes(aligned: AlignedCalls) -> Iterator[Fix]:
    """A is the port, so it is corrected first."""
    for side in SIDES:
        for call_pair in aligned.differing:
            corrections = [found for difference in call_pair.differences if (found := difference.correction(side))]
            if len(corrections) > 1:
                corrections.append({name: value for found in corrections for name, value in found.items()})
            yield from (Fix(side, getattr(call_pair, side), found) for found in corrections)


def _flipped_flags(aligned: AlignedCalls) -> Iterator[Fix]:
    for side in SIDES:
        for call in aligned.calls(side):
            for name, value in call.arguments.items():
                if isinstance(value, bool) and name not in IRRELEVANT:
                    yield Fix(side, call, {name: not value})


def _numbers(aligned: AlignedCalls) -> Iterator[tuple[SideName, Call, str]]:
    for side in SIDES:
        for call in aligned.calls(side):
            for name, value in call.arguments.items():
                scalar = isinstance(value, float) or (type(value) is int and name in ("other", "y"))
                if scalar and value and np.isfinite(value) and name not in IRRELEVANT:
                    yield side, call, name


def _shown(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) and not value.is_integer() else repr(value)


class _Search:
    def __init__(self, models: ModelPair, region: Region, before: Outcome, setup: Setup) -> None:
        self._models, self._region, self._before, self._setup = models, region, before, setup
        self._targets: dict[SideName, Bounded] = {}

    def works(self, fix: Fix) -> bool:
        try:
            results = {fix.side: self._run(fix), opposite(fix.side): self._target(opposite(fix.side))}
        except NotEvaluable:
            return False
        region = self._region
        if self._before.deviation is None and region.layout.keeps_order:
            region = replace(region, layout=Layout.flat(results["b"].value.shape))
        after = self._models.outcome(region, results["a"], results["b"])
        return after.agrees and after.relative * tolerances.FIX_GAIN <= self._before.relative

    def fitted(self, side: SideName, call: Call, name: str) -> Iterator[Fix]:
        """Secant steps on the number's logarithm, then its roundings from the shortest on."""
        value = float(call.arguments[name])
        try:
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
        except NotEvaluable:
            return
        for rounded in dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4, 8)):
            yield Fix(side, call, {name: rounded})

    def _residual(self, fix: Fix) -> np.ndarray:
        results = {fix.side: self._run(fix).value, opposite(fix.side): self._target(opposite(fix.side)).value}
        if results["a"].shape != self._region.layout.shape or results["a"].dtype.kind != "f":
            raise NotEvaluable("there is nothing to fit")
        with np.errstate(all="ignore"):
            gap = results["a"] - self._region.layout.to_a(results["b"])
        return np.nan_to_num(gap.ravel(), posinf=0, neginf=0)

    def _run(self, fix: Fix) -> Bounded:
        setup = replace(self._setup, values="bare", overrides={(fix.side, fix.call.index): fix.arguments})
        return self._models.result(self._region, fix.side, setup)

    def _target(self, side: SideName) -> Bounded:
        """The side that stays as it is. Its bound is doubled, to stand for the other's too."""
        if side not in self._targets:
            try:
                result = self._models.result(self._region, side, replace(self._setup, values="native"))
            except NotEvaluable:  # A capture cannot be replayed, but its audited fragments can stand for it.
                calls = self._region.subgraph(side).calls
                sound = {(side, call.index) for call in calls if self._models.sides[side].trusts(call)}
                result = self._models.result(self._region, side, replace(self._setup, trusted=frozenset(sound)))
            self._targets[side] = Bounded(result.value, None if result.error is None else 2 * result.error)
        return self._targets[side]
