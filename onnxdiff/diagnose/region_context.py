"""The context of a region whose results differ, with the searches that several causes share."""

from dataclasses import replace
from functools import cached_property

from onnxdiff.core.regions import Region
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import describe
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.fix_doubts import doubt_about
from onnxdiff.diagnose.fixes import find_fix, matters
from onnxdiff.verify.alignment import AlignedCalls, CallPair, align_calls
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.replacements import Fix, Search
from onnxdiff.verify.witnesses import ResultsDiffer


class RegionContext(Context[ResultsDiffer]):
    @property
    def models(self) -> ModelPair:
        return self.witness.models

    @property
    def region(self) -> Region:
        return self.witness.region

    @property
    def experiment(self) -> Experiment:
        return self.witness.experiment

    @cached_property
    def aligned(self) -> AlignedCalls:
        return align_calls(self.models, self.region, self.shared.cleared)

    @cached_property
    def search(self) -> Search:
        return Search(self.experiment, self.region, self.witness.divergence)

    @cached_property
    def fix(self) -> Fix | None:
        """Other arguments for one call that remove the difference."""
        assert self.shared.forward is not None
        return find_fix(self.experiment, self.region, self.aligned, self.witness.divergence, self.shared.forward.fresh)

    @cached_property
    def plain(self) -> Explanation:
        """The calls and arguments that differ, where nothing more is known."""
        fix, forward, divergence = self.fix, self.shared.forward, self.witness.divergence
        assert forward is not None
        doubt = doubt_about(fix, forward, self.experiment, self.region, divergence) if fix and fix.side == "a" else None
        return describe(self.models, self.region, self._blamable(), divergence, fix, self.search, doubt)

    def _blamable(self) -> AlignedCalls:
        """Without the arguments that differ and change nothing here."""

        def trimmed(pair: CallPair) -> CallPair:
            fixed = self.fix.arguments.keys() if self.fix and self.fix.call is pair[self.fix.side] else set()
            needed = [x for x in pair.differences if self.fix and x.correction(self.fix.side).keys() & fixed]
            kept = needed or [x for x in pair.differences if matters(self.experiment, self.region, pair, x)]
            return replace(pair, differences=tuple(kept))

        return replace(self.aligned, call_pairs=tuple(map(trimmed, self.aligned.call_pairs)))
