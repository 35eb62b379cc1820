"""The context of a region whose results differ, with the searches that several causes share."""

from functools import cached_property

from onnxdiff.core.regions import Region
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import describe
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.fixes import find_fix
from onnxdiff.verify.alignment import AlignedCalls, align_calls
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
        return describe(self.models, self.region, self.aligned, self.witness.divergence, self.fix, self.search)
