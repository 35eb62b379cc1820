"""Name the cause of a region that differs."""

from dataclasses import replace

from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.bench import SIDES, Bench, Outcome, Setup
from onnxdiff.judge.blame import layout_origin, line_up
from onnxdiff.judge.definitions import definition_finding, has_other_sources, layout_finding, wiring_finding
from onnxdiff.judge.fixes import Fix, find_fix
from onnxdiff.judge.kernels import always_wrong_kernel, kernel_finding, off_calls, shows_natively
from onnxdiff.judge.masks import inverted_mask_finding
from onnxdiff.judge.precision import emulated_finding
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.judge.weights import weights_finding
from onnxdiff.match.regions import Region
from onnxdiff.report.model import Finding, SideName

# A number read from a tensor carries that run's rounding into the argument that it becomes.
_READOUT_SLACK = 1e-4


class Diagnosis:
    def __init__(self, bench: Bench, changes: WeightChanges, setup: Setup, cleared: set[tuple[SideName, int]]) -> None:
        self._bench, self._changes, self._setup, self._cleared = bench, changes, setup, cleared

    def of_differing(self, region: Region) -> Finding | None:
        """None if the difference is not the models' own: an export that is wrong only on this input, or a readout."""
        bench, setup = self._bench, self._setup
        outcome = self._confirmed(region, setup)
        if outcome.agrees:
            return None
        unequal = [] if setup.borrow else bench.unequal_weights(region)
        if unequal:
            setup = replace(setup, borrow=True)
            with_same_weights = self._confirmed(region, setup)
            if with_same_weights.agrees:
                return weights_finding(self._changes, region, unequal, outcome)
            outcome = with_same_weights
        lineup = line_up(bench, region, self._cleared)
        if lineup.only_moves and has_other_sources(bench, region):
            return wiring_finding(bench, region, outcome)
        if origin := layout_origin(bench, region):
            return layout_finding(bench, region, origin, outcome)
        if mask := inverted_mask_finding(bench, region, lineup, outcome, setup):
            return mask
        fix = find_fix(bench, region, lineup, outcome, setup)
        if fix and _is_readout_rounding(fix):
            return None
        if fix is None and (reduced := emulated_finding(bench, region, outcome, setup)):
            return reduced
        if fix is None and (wrong := always_wrong_kernel(bench, region, lineup, setup)):
            return kernel_finding(bench, region, *wrong)
        finding = definition_finding(bench, region, lineup, outcome, fix)
        if unequal and lineup.twins:
            also = weights_finding(self._changes, region, unequal, outcome)
            return replace(finding, message=f"{finding.message} The weights differ too. {also.message}", kind=None)
        return finding

    def of_agreeing(self, region: Region) -> Finding | None:
        """A region whose fragments agree can still have a kernel that does not do what they say."""
        bench = self._bench
        for side, call in off_calls(bench, region):
            if shows_natively(bench, region, side, replace(self._setup, borrow=True)):
                return self._argument_instead(region, side) or kernel_finding(bench, region, side, call)
        return None

    def _argument_instead(self, region: Region, side: SideName) -> Finding | None:
        """An export that drops an argument looks like a kernel's fault, if only large values feel that argument."""
        lineup = line_up(self._bench, region)
        setup = replace(self._setup, borrow=True, data=side)
        if not lineup.differing:
            return None
        try:
            outcome = self._bench.compare(region, replace(setup, values="native"))
        except NotEvaluable:
            return None
        fix = find_fix(self._bench, region, lineup, outcome, setup)
        return definition_finding(self._bench, region, lineup, outcome, fix) if fix else None

    def _confirmed(self, region: Region, setup: Setup) -> Outcome:
        if all(self._bench.sides[side].replay for side in SIDES):
            try:
                return self._bench.compare(region, replace(setup, values="checked"))
            except NotEvaluable:
                pass
        return self._bench.compare(region, setup)


def _is_readout_rounding(fix: Fix) -> bool:
    return fix.call.follows_readout and all(
        isinstance(value, float) and abs(value - fix.call.arguments[name]) <= _READOUT_SLACK * abs(value)
        for name, value in fix.arguments.items()
    )
