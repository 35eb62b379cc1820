"""What is known of each region so far. Each step of the forward pass takes this, and gives more."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from onnxdiff.core.claims import Differs, Status, Unknown, Waived, Witness
from onnxdiff.reference import tolerances
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import Cancelled

RegionStatus = tuple[int, Status]


@dataclass(frozen=True)
class Unjudged(Unknown):
    """No experiment can judge the region. Two recorded runs that stay close through it may still speak for it."""

    gain: float = tolerances.UNJUDGED_GAIN
    """By how much their gap may grow in it."""


@dataclass(frozen=True)
class Measured:
    """A region on the recorded input, with dropout off. A difference here is no claim yet: it may cancel later."""

    agrees: bool
    excess: float | None = None
    loose: bool = False
    """Its bound is too wide to mean much."""


@dataclass(frozen=True)
class RegionClaims:
    measured: Mapping[int, Measured]
    statuses: tuple[RegionStatus, ...]
    """A region can have several, and the worst counts."""

    def plus(self, more: Iterable[RegionStatus]) -> "RegionClaims":
        return replace(self, statuses=(*self.statuses, *more))

    def changed(self, change: Callable[[int, Status], Status]) -> "RegionClaims":
        return replace(self, statuses=tuple((index, change(index, status)) for index, status in self.statuses))

    @cached_property
    def agreeing(self) -> dict[int, bool]:
        """For every region that was measured."""
        return {index: each.agrees for index, each in self.measured.items()}

    @cached_property
    def faults(self) -> dict[int, Witness]:
        """The first witness against each region that differs."""
        return {index: x.witness for index, x in reversed(self.statuses) if isinstance(x, Differs)}

    @cached_property
    def unjudged(self) -> dict[int, str]:
        return {index: x.reason for index, x in reversed(self.statuses) if isinstance(x, Unknown)}

    @cached_property
    def ignored(self) -> set[int]:
        return {index for index, status in self.statuses if isinstance(status, Waived)}

    @cached_property
    def groups(self) -> list[frozenset[int]]:
        """Those that differ inside and agree as a whole."""
        return [status.witness.group for _, status in self.statuses if isinstance(status.witness, Cancelled)]

    @cached_property
    def in_groups(self) -> frozenset[int]:
        return frozenset().union(*self.groups)

    def is_sound(self, index: int) -> bool:
        """Whether the region was judged, and nothing stands against it."""
        return index in self.measured and index not in self.faults and index not in self.unjudged

    def apart_by_rounding(self, models: ModelPair) -> set[int]:
        """The regions whose recorded values can only be apart by rounding, since nothing before them differs."""
        doubtful = [
            region.index
            for region in models.regions
            if region.index not in self.measured or region.index in self.faults or region.is_random
        ]
        return self.measured.keys() - models.after(doubtful) - self.in_groups
