"""Search for arguments that make a difference go away, by replaying the region with them.

In turn: the other side's values for arguments that differ, each flag flipped, and each number fitted. All of that is
tried on the port, A, before any of it is tried on the reference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from onnxdiff.core.arguments import IRRELEVANT, OPTIONAL, SCALARS, built_in_elsewhere
from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.layout import Layout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import AlignedCalls
from onnxdiff.judge.fresh_inputs import FreshInputs, redrawn
from onnxdiff.judge.model_pair import Formula, ModelPair, Outcome, Setup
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
    formula: Formula | None = None
    """Computes the call's results in its stead."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.arguments.items())


def find_fix(
    models: ModelPair, region: Region, aligned: AlignedCalls, before: Outcome, setup: Setup, fresh: FreshInputs
) -> Fix | None:
    """One that removes the difference, also on an input that it was not fitted to."""
    search, random = Search(models, region, before, setup), np.random.default_rng(0)

    def is_verified(fix: Fix) -> bool:
        if not search.works(fix):
            return False
        # Drawing the operands apart is cheap. Only where that breaks a tie between them does B have to run.
        drawn = {source: redrawn(models.feed(source, "b", setup), random) for source in region.sources}
        others = (replace(setup, data="b", substitutes=each) for each in (drawn, fresh.setups[0].substitutes))
        return fix.call.follows_readout or any(Search(models, region, before, each).works(fix) for each in others)

    # A flag or a number that was found by search gives equal labels too easily.
    searched = is_float(models.recorded(region, "b").dtype) or not setup.substitutes
    # An exported file's attribute is nothing that its user can pass.
    for side in sorted(SIDES, key=lambda each: any(map(is_node, aligned.calls(each)))):
        proposals = [*suggested_fixes(aligned, side), *islice(_switches(aligned, side), _MOST_FLAGS * searched)]
        numbers = islice(_numbers(aligned, side), _MOST_NUMBERS if before.deviation and searched else 0)
        fitted = (fix for number in numbers for fix in search.fitted(side, *number))
        if fix := next(filter(is_verified, chain(proposals, fitted)), None):
            return fix
    return None


def partial_fix(search: "Search", aligned: AlignedCalls) -> tuple[Fix | None, bool]:
    """The other side's arguments where they narrow the difference, and whether a replay could tell."""
    tried = False
    for fix in (fix for side in SIDES for fix in suggested_fixes(aligned, side)):
        if (after := search.after(fix)) is not None:
            tried = True
            if after.relative * tolerances.HELPS < search.before.relative:
                return fix, True
    return None, tried


def suggested_fixes(aligned: AlignedCalls, side: SideName) -> Iterator[Fix]:
    for call_pair in aligned.differing:
        corrections = [found for difference in call_pair.differences if (found := difference.correction(side))]
        if len(corrections) > 1:
            corrections.append({name: value for found in corrections for name, value in found.items()})
        yield from (Fix(side, getattr(call_pair, side), found) for found in corrections)


def is_node(call: Call) -> bool:
    """Whether it is a node of an exported file."""
    return call.place.op.startswith("onnx.")


def _switches(aligned: AlignedCalls, side: SideName) -> Iterator[Fix]:
    for call in aligned.unmatched(side):
        yield from (Fix(side, call, {name: value}) for name, value in built_in_elsewhere(call).items())
    for call in aligned.calls(side):
        for name, value in call.arguments.items():
            if isinstance(value, bool) and name not in IRRELEVANT:
                yield Fix(side, call, {name: not value})
            elif name in OPTIONAL and value is not None:
                yield Fix(side, call, {name: None})


def _numbers(aligned: AlignedCalls, side: SideName) -> Iterator[tuple[Call, str]]:
    for call in aligned.calls(side):
        for name, value in call.arguments.items():
            scalar = isinstance(value, float) or (type(value) is int and name in SCALARS)
            if scalar and value and np.isfinite(value) and name not in IRRELEVANT:
                yield call, name


def _shown(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) and not value.is_integer() else repr(value)


class Search:
    def __init__(self, models: ModelPair, region: Region, before: Outcome, setup: Setup) -> None:
        self._models, self._region, self.before, self._setup = models, region, before, setup
        self._targets: dict[SideName, Bounded] = {}

    def works(self, fix: Fix) -> bool:
        after = self.after(fix)
        before = self.before.relative if self.before.deviation and self.before.deviation.is_finite else np.inf
        return after is not None and after.agrees and after.relative * tolerances.FIX_GAIN <= before

    def after(self, fix: Fix) -> Outcome | None:
        """None where the calls cannot be run with it."""
        try:
            results = {fix.side: self._run(fix), opposite(fix.side): self._target(opposite(fix.side))}
        except NotEvaluable:
            return None
        region = self._region
        if self.before.deviation is None and region.layout.keeps_order:
            region = replace(region, layout=Layout.flat(results["b"].value.shape))
        return self._models.outcome(region, results["a"], results["b"])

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
        key = fix.side, fix.call.index
        formulas = {key: fix.formula} if fix.formula else {}
        setup = replace(self._setup, values="bare", overrides={key: fix.arguments}, formulas=formulas)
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
