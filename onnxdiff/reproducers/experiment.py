"""What a reproducer does, as data: arrays, each side's calls on them, and how the two results line up."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxdiff.core.capture import Arguments, Call
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.recording.autograd import Differentiate
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reproducers.arrangement import Arrangement
from onnxdiff.reproducers.dialects import DIALECTS


class NoReproducer(Exception):
    """Its text says why, and completes a sentence."""


@dataclass(frozen=True)
class Leaf:
    """A tensor that a side makes of one of the stored arrays."""

    array: str
    dtype: str
    arrangement: Arrangement | None = None
    takes_gradient: bool = False
    inverted: bool = False
    origin: str = ""
    """A parameter's name in the model."""


@dataclass(frozen=True)
class Step:
    call: Call
    operands: tuple[Hashable, ...]
    """Keys of leaves, or outputs of earlier steps."""
    overrides: Arguments = field(default_factory=dict)
    cuts_gradient: bool = False


@dataclass(frozen=True)
class Backward:
    """Makes a track's result the gradient of one of its leaves."""

    differentiate: Differentiate | None
    """None where only the script takes the gradient."""
    upstream: Leaf
    leaf: Hashable


@dataclass(frozen=True)
class ScriptSide:
    """A side that the script runs."""

    side: Evaluator
    leaves: Mapping[Hashable, Leaf]
    steps: tuple[Step, ...]
    output: Hashable
    backward: Backward | None = None
    contiguous: bool = True
    """False where replays need the recorded strides, which the script gets by making the same views."""

    @property
    def framework(self) -> str:
        return self.side.capture.environment["framework"]

    @property
    def name(self) -> str:
        return DIALECTS[self.framework].title


@dataclass(frozen=True)
class Stored:
    """A side that the script only reads."""

    result: Bounded
    name: str


@dataclass(frozen=True)
class Experiment:
    arrays: Mapping[str, np.ndarray]
    weights: frozenset[str]
    """The arrays that are parameters. The others are data."""
    a: ScriptSide | Stored
    b: ScriptSide | Stored
    arrangement: Arrangement | None = None
    mended: "Experiment | None" = None
    """The same arrays with the fault repaired, where a repair is known. Shrinking must keep it in agreement."""

    @property
    def scripted_sides(self) -> list[ScriptSide]:
        return [side for side in (self.a, self.b) if isinstance(side, ScriptSide)]
