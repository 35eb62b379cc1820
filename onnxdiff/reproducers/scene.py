"""What a reproducer does, as data: arrays, each side's calls on them, and how the two results line up."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxdiff.core.converter import Traits
from onnxdiff.core.framework import Framework, Syntax
from onnxdiff.core.program import Instruction, Program
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reproducers.arrangement import Arrangement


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
    view: Traits | None = None
    """Makes the array the flat memory of a tensor that lies so."""


@dataclass(frozen=True)
class Backward:
    """Makes a side's result the gradient of one of its leaves."""

    upstream: Leaf
    leaf: Hashable
    cuts: Collection[int] = ()
    """The calls that the model makes without gradients."""


@dataclass(frozen=True)
class ScriptSide:
    """A side that the script runs."""

    side: Evaluator
    leaves: Mapping[Hashable, Leaf]
    steps: tuple[Instruction, ...]
    output: Hashable
    backward: Backward | None = None
    contiguous: bool = True
    """False where replays need the recorded strides, which the script gets by making the same views."""

    @property
    def framework(self) -> str:
        return self.side.framework.name

    @property
    def syntax(self) -> Syntax:
        return syntax_of(self.side.framework)

    @property
    def program(self) -> Program:
        return Program(self.steps, (self.output,))

    @property
    def evaluator(self) -> Evaluator:
        assert self.side.replay is not None
        return replace(self.side, replay=partial(self.side.replay, contiguous=self.contiguous))

    @property
    def name(self) -> str:
        return self.side.framework.title


@dataclass(frozen=True)
class Stored:
    """A side that the script only reads."""

    result: Bounded
    name: str


@dataclass(frozen=True)
class Scene:
    arrays: Mapping[str, np.ndarray]
    weights: frozenset[str]
    """The arrays that are parameters. The others are data."""
    a: ScriptSide | Stored
    b: ScriptSide | Stored
    arrangement: Arrangement | None = None
    mended: "Scene | None" = None
    """The same arrays with the fault repaired, where a repair is known. Shrinking must keep it in agreement."""

    @property
    def scripted_sides(self) -> list[ScriptSide]:
        return [side for side in (self.a, self.b) if isinstance(side, ScriptSide)]


def syntax_of(framework: Framework) -> Syntax:
    if framework.syntax is None:
        raise NoReproducer(f"the calls of {framework.title} cannot be written out")
    return framework.syntax
