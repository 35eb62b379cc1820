"""Name the cause of a region that differs."""

from dataclasses import replace

from onnxdiff.core.arrays import holds_sines
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.attention import attention_finding
from onnxdiff.judge.blame import align_calls, layout_origin
from onnxdiff.judge.definitions import definition_finding
from onnxdiff.judge.experts import experts_finding
from onnxdiff.judge.exports import export_finding
from onnxdiff.judge.fixes import Fix, Search, find_fix
from onnxdiff.judge.fresh_inputs import FreshInputs, is_mask
from onnxdiff.judge.in_place import in_place_finding
from onnxdiff.judge.kernels import always_wrong_kernel, kernel_finding, off_calls, shows_natively
from onnxdiff.judge.known.forward import has_formula, recognised
from onnxdiff.judge.masks import inverted_mask_finding, masked_rows_finding
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.judge.operands import has_other_sources
from onnxdiff.judge.precision import emulated_finding
from onnxdiff.judge.tables import table_finding
from onnxdiff.judge.weight_changes import WeightChanges
from onnxdiff.judge.weights import tied_on_one_side, weights_finding
from onnxdiff.judge.wiring import kept_axis_finding, layout_finding, wiring_finding
from onnxdiff.reference import tolerances


class Diagnosis:
    def __init__(
        self,
        models: ModelPair,
        changes: WeightChanges,
        setup: Setup,
        cleared: set[tuple[SideName, int]],
        fresh: FreshInputs,
    ) -> None:
        self._fresh = fresh
        self._models, self._changes, self._setup, self._cleared = models, changes, setup, cleared

    def of_differing(self, region: Region, setup: Setup) -> Finding | None:
        """None if the difference is not the models' own: a wrong export, or a readout's or a table's rounding."""
        models = self._models
        outcome = self._confirmed(region, setup)
        if outcome.agrees or self._is_table_rounding(region, setup):
            return None
        unequal = [] if setup.same_weights else models.unequal_weights(region)
        if unequal:
            setup = replace(setup, same_weights=True)
            with_same_weights = self._confirmed(region, setup)
            if with_same_weights.agrees:
                if tie := tied_on_one_side(models, unequal[0]):
                    return replace(tie, evidence=outcome.evidence, region=region.index)
                return weights_finding(self._changes, region, unequal, outcome)
            outcome = with_same_weights
        aligned = align_calls(models, region, self._cleared)
        if written := in_place_finding(models, region, aligned, outcome):
            return written
        if aligned.only_moves and has_other_sources(models, region):
            return wiring_finding(models, region, outcome)
        if origin := layout_origin(models, region):
            return layout_finding(models, region, origin, outcome)
        if rows := masked_rows_finding(models, region, outcome):
            return attention_finding(models, region, outcome, setup) or rows  # The other rows may differ too.
        if mask := inverted_mask_finding(models, region, aligned, outcome, setup):
            return mask
        if table := table_finding(models, region, outcome, setup):
            return table
        fix = find_fix(models, region, aligned, outcome, setup, self._fresh)
        if fix and _is_readout_rounding(fix):
            return None
        search = Search(models, region, outcome, setup)
        plain = definition_finding(models, region, aligned, outcome, fix, search)
        if not unequal and (known := recognised(models, aligned, search, fix, plain)):
            return known
        if fix is None and (reduced := emulated_finding(models, region, outcome, setup)):
            return reduced
        if fix is None and (wrong := always_wrong_kernel(models, region, aligned, setup)):
            return kernel_finding(models, region, *wrong)
        finding = plain
        if fix is None:
            inside = attention_finding(models, region, outcome, setup) or experts_finding(models, region, outcome)
            finding = inside or kept_axis_finding(models, region, outcome) or plain
        finding = export_finding(models, aligned, fix, finding) or finding
        if unequal and aligned.call_pairs and not aligned.same_spelling:
            also = weights_finding(self._changes, region, unequal, outcome)
            return replace(finding, message=f"{finding.message} The weights differ too. {also.message}", kind=None)
        return finding

    def of_agreeing(self, region: Region) -> Finding | None:
        """A region whose fragments agree can still have a kernel that does not do what they say."""
        models = self._models
        for side, call in off_calls(models, region):
            if shows_natively(models, region, side, replace(self._setup, same_weights=True)):
                return self._argument_instead(region, side) or kernel_finding(models, region, side, call)
        return None

    def _argument_instead(self, region: Region, side: SideName) -> Finding | None:
        """An argument or a known difference that the export drops looks like a kernel's fault, if it seldom shows."""
        aligned = align_calls(self._models, region)
        setup = replace(self._setup, same_weights=True, data=side)
        if not (aligned.differing or has_formula(self._models, aligned)):
            return None
        try:
            outcome = self._models.compare(region, replace(setup, values="native"))
        except NotEvaluable:
            return None
        fix = find_fix(self._models, region, aligned, outcome, setup, self._fresh) if aligned.differing else None
        plain = definition_finding(self._models, region, aligned, outcome, fix)
        known = recognised(self._models, aligned, Search(self._models, region, outcome, setup), fix, plain)
        if known or fix is None:
            return known
        return export_finding(self._models, aligned, fix, plain) or plain

    def _is_table_rounding(self, region: Region, setup: Setup) -> bool:
        """Each side's constructor works out its own sines, with its own last bits."""
        tables = {
            (side, key)
            for side, graph in self._models.graphs.items()
            for key in region.subgraph(side).program.leaves
            if isinstance(key, str) and key in graph.tables and holds_sines(table := graph.capture.tensors[key])
            if not is_mask(table)
        }
        return bool(tables) and self._confirmed(region, replace(setup, inexact=tables)).agrees

    def _confirmed(self, region: Region, setup: Setup) -> Outcome:
        if setup.values == "reference" and all(self._models.sides[side].replay for side in SIDES):
            try:
                return self._models.compare(region, replace(setup, values="checked"))
            except NotEvaluable:
                pass
        return self._models.compare(region, setup)


def _is_readout_rounding(fix: Fix) -> bool:
    return fix.call.follows_readout and all(
        isinstance(value, float) and abs(value - fix.call.arguments[name]) <= tolerances.READOUT * abs(value)
        for name, value in fix.arguments.items()
    )
