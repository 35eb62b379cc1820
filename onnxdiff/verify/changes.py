"""What an experiment can change about the recorded runs. Where two changes touch one thing, the later counts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.capture import Arguments
from onnxdiff.core.report import SideName
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.emulation import Emulation

Formula = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
"""Gives a call's results from its operands."""


@dataclass(frozen=True)
class DataOf:
    """This side's recorded values enter the regions, in place of B's."""

    side: SideName


@dataclass(frozen=True)
class OtherValues:
    """These enter the regions, in place of the recorded ones."""

    by_region: Mapping[int, np.ndarray]
    """Arranged as in B."""


@dataclass(frozen=True)
class Carried:
    """A side goes on from its own result for an earlier region, which merges that region into the later one."""

    results: Mapping[tuple[SideName, int], Bounded]


@dataclass(frozen=True)
class SameWeights:
    """A takes B's weights."""


@dataclass(frozen=True)
class OtherWeights:
    by_side: Mapping[SideName, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class OwnDtype:
    """As a rule, both sides round what one of them holds in a narrower dtype. These tensors are left as they are."""

    names: Collection[str]


@dataclass(frozen=True)
class Inexact:
    """The last bits of these stored tables do not count."""

    tables: Collection[tuple[SideName, str]]


@dataclass(frozen=True)
class OtherArguments:
    side: SideName
    call: int
    arguments: Arguments


@dataclass(frozen=True)
class OtherResults:
    """A formula stands in for a call: another definition of it, or chosen values for a random draw."""

    side: SideName
    call: int
    formula: Formula


@dataclass(frozen=True)
class ByFragment:
    """These calls are evaluated by their ONNX form, whatever their audit says."""

    side: SideName
    calls: Collection[int]


@dataclass(frozen=True)
class Emulated:
    """The operands of products are rounded to a narrower format."""

    emulation: Emulation


Change = (
    DataOf
    | OtherValues
    | Carried
    | SameWeights
    | OtherWeights
    | OwnDtype
    | Inexact
    | OtherArguments
    | OtherResults
    | ByFragment
    | Emulated
)
