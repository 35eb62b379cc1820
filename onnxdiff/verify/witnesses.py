"""What the forward pass can measure in a region. `diagnose/` puts these into words."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Witness
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence


@dataclass(frozen=True, eq=False)
class RegionWitness(Witness):
    experiment: Experiment
    """The one that shows it."""
    region: Region
    _: KW_ONLY
    hidden: bool = False
    """The recorded values hide it."""
    padding: str | None = None
    """The name of a mask input, if the difference lies only where that is 0."""

    @property
    def models(self) -> ModelPair:
        return self.experiment.models

    @property
    def fault(self) -> str:
        """The calls that one side lacks and the arguments that differ, but for numbers that come from the data."""
        aligned = align_calls(self.models, self.region)
        parts = [f"only {side} calls {label(call.place.op)}" for side in SIDES for call in aligned.unmatched(side)]
        for pair in aligned.differing:
            from_data = aligned.only_moves or pair.a.follows_readout or pair.b.follows_readout
            for each in pair.differences:
                parts.append(each.meaning if from_data else f"{each.meaning} {each.a.value} against {each.b.value}")
        return ", ".join(dict.fromkeys(parts)) or "other results"


@dataclass(frozen=True, eq=False)
class ResultsDiffer(RegionWitness):
    divergence: Divergence
    magnified: bool = False
    """The gap is too small to count here, and `divergence` is that of a later region."""
    weights_too: bool = False
    """The region's weights differ, and the results still do once they are equal."""

    @property
    def size(self) -> float | None:
        return self.divergence.excess if self.divergence.same_shape else None


@dataclass(frozen=True, eq=False)
class WeightsDiffer(RegionWitness):
    divergence: Divergence | None = None
    """Of the results, where equal weights are all that it takes to make them agree."""

    @property
    def fault(self) -> str:
        names = dict.fromkeys(pair.a.piece.parameter for pair in self.models.unequal_weights(self.region))
        return f"other values in {', '.join(names)}"

    @property
    def size(self) -> float | None:
        return self.divergence.excess if self.divergence and self.divergence.same_shape else None


@dataclass(frozen=True, eq=False)
class KernelOff(RegionWitness):
    """The two sides' ONNX forms agree, but this call does not compute what its form says."""

    side: SideName
    call: Call

    @property
    def fault(self) -> str:
        return f"the kernel of {self.side}"

    @property
    def size(self) -> float | None:
        return self.models.sides[self.side].audits[self.call.index].excess


@dataclass(frozen=True, eq=False)
class Cancelled(RegionWitness):
    """The region differs, and the group agrees as a whole."""

    group: frozenset[int]


Aspect = Literal[
    "one side drops",
    "dropout rate",
    "dropout scale",
    "shared along axes",
    "one side draws",
    "distribution",
    "mask shape",
    "use of the mask",
    "mask rate",
    "use of the draws",
]


@dataclass(frozen=True, eq=False)
class DrawsDiffer(RegionWitness):
    aspect: Aspect
    calls: Mapping[SideName, Call | None]
    figures: Mapping[SideName, Any]
    """What was measured of that aspect. Only one side has a figure where only it has the aspect."""

    @property
    def fault(self) -> str:
        rates = [f"{x:.3g}" for x in self.figures.values() if isinstance(x, float)]
        return f"{self.aspect} {' against '.join(rates)}".strip()
