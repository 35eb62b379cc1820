"""How the two sides' results for one region compare."""

from dataclasses import dataclass

import numpy as np

from onnxdiff.core.layout import Layout, Shape, squeezed
from onnxdiff.core.regions import Region
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.unmatched import carried
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.verify.model_pair import ModelPair


@dataclass(frozen=True)
class Divergence:
    """An outcome's figures without its tensors, so that a model with a thousand faults fits in memory."""

    shapes: tuple[Shape, Shape]
    same_shape: bool = False
    excess: float = np.inf
    relative: float = np.inf
    share: float = 1.0
    """Of the elements, those outside their bound."""
    is_finite: bool = False
    evidence: str | None = None


@dataclass(frozen=True)
class Outcome:
    deviation: Deviation | None
    """None where the shapes differ."""
    shapes: tuple[Shape, Shape]

    @property
    def agrees(self) -> bool:
        return self.deviation is not None and self.deviation.agrees

    @property
    def relative(self) -> float:
        if self.deviation is None or (self.deviation.excess == np.inf and not self.deviation.relative):
            return np.inf
        return self.deviation.relative

    @property
    def divergence(self) -> Divergence:
        if (found := self.deviation) is None:
            return Divergence(self.shapes)
        return Divergence(
            self.shapes, True, found.excess, self.relative, found.share, found.is_finite, found.describe()
        )


def outcome_of(models: ModelPair, region: Region, a: Bounded, b: Bounded) -> Outcome:
    """Compare two results, each in its own side's arrangement."""
    layout = region.layout
    if b.shape != models.graphs["b"].shape(region.b.output) and a.value.size == b.value.size:
        layout = _for_other_sizes(layout, a.shape, b.shape)
    if a.shape != layout.shape or a.value.size != b.value.size:
        return Outcome(None, (a.shape, b.shape))
    return Outcome(deviation(a, b.rearranged(layout.to_a)), (a.shape, b.shape))


def _for_other_sizes(layout: Layout, a: Shape, b: Shape) -> Layout:
    """A result whose size follows the data, as the rows that a filter keeps do, has another shape on other values."""
    if layout.keeps_order:
        return Layout.flat(a if squeezed(a) == squeezed(b) or len(a) != len(b) else b)
    if (moved := carried(layout, b)).keeps_order:
        raise NotEvaluable("its result has another size on these values, and the two sides order it differently")
    return moved
