"""What a cause is given."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from onnxdiff.core.claims import Witness
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.weight_changes import WeightChanges
from onnxdiff.verify.forward import Forward

W = TypeVar("W", bound=Witness, covariant=True)


@dataclass(frozen=True)
class Shared:
    """What all causes of one run share."""

    forward: Forward | None
    """None for one model alone."""
    cuts: dict[tuple[SideName, int], Explanation] = field(default_factory=dict)
    """By side and region, the cut gradients that have been explained."""

    @cached_property
    def weight_changes(self) -> WeightChanges:
        assert self.forward is not None
        return WeightChanges(self.forward.models)

    @cached_property
    def cleared(self) -> set[tuple[SideName, int]]:
        """The calls of the regions that agree. Two regions can share a call, which is then not to blame."""
        assert self.forward is not None
        agreeing = (self.forward.models.regions[x] for x, agrees in self.forward.known.agreeing.items() if agrees)
        return {(side, call.index) for region in agreeing for side in SIDES for call in region.subgraph(side).calls}


@dataclass(frozen=True)
class Context(Generic[W]):
    witness: W
    shared: Shared
    differs: bool = True
    """False where the explanation becomes a note."""
