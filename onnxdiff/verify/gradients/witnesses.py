"""What can be measured of two sides' gradients, from a replay or from captures."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Witness
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.match.uses import Use
from onnxdiff.match.weights import WeightPair
from onnxdiff.verify.model_pair import ModelPair


@dataclass(frozen=True)
class Disagreement:
    """One gradient that differs."""

    pair: WeightPair | None
    """None for the gradient of a value that enters the regions."""
    relative: float
    description: str
    excess: float | None = None
    imprecise: SideName | None = None
    """The side that departs from its own float64 run, where the two float64 runs agree."""


@dataclass(frozen=True, eq=False)
class GradientWitness(Witness):
    models: ModelPair
    regions: Sequence[Region]

    def calls(self, side: SideName) -> list[Call]:
        return list({call.index: call for region in self.regions for call in region.subgraph(side).calls}.values())


@dataclass(frozen=True, eq=False)
class GradientsDiffer(GradientWitness):
    found: Sequence[Disagreement]
    cut: tuple[SideName, Call] | None = None
    """A call that passes no gradient back."""
    at_kinks: bool = False
    """They agree once the values are moved off their ties."""
    reaches: str | None = None
    """A parameter whose gradient that changes all the same."""

    def frozen(self, side: SideName) -> list[Use]:
        """The weights among those found that this side does not train."""
        uses = [each.pair[side] for each in self.found if each.pair]
        return [use for use in uses if not self.models.sides[side].capture.values[use.piece.parameter].requires_grad]

    @property
    def fault(self) -> str:
        parts = [f"{side} freezes {use.piece.parameter}" for side in SIDES for use in self.frozen(side)]
        if self.cut:
            parts.append(f"{self.cut[0]} cuts the gradient")
        if self.at_kinks:
            parts.append("other subgradients")
        return ", ".join(dict.fromkeys(parts)) or "other gradients"

    @property
    def size(self) -> float | None:
        """A gradient that is missing has no size that could grow."""
        if self.cut or self.at_kinks or any(map(self.frozen, SIDES)):
            return None
        return max((each.excess for each in self.found if each.excess), default=None)


@dataclass(frozen=True, eq=False)
class LoneParameter(GradientWitness):
    """A trained parameter with no partner. A zero bias on one side shows in no output."""

    side: SideName
    call: Call
    name: str

    @property
    def fault(self) -> str:
        return f"only {self.side} trains {self.name}"


@dataclass(frozen=True, eq=False)
class LossesDiffer(GradientWitness):
    """Two loops send other gradients back into an output that agrees."""

    places: Sequence[Place]
    relative: float

    @property
    def fault(self) -> str:
        return "other losses"


@dataclass(frozen=True, eq=False)
class SharedWeight(Witness):
    """Layers that share a weight on one side only have equal gradients each, and still train differently."""

    models: ModelPair
    side: SideName
    pairs: Sequence[WeightPair]

    @property
    def fault(self) -> str:
        return f"only {self.side} ties {self.pairs[0][self.side].piece.parameter}"
