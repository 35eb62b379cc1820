"""A run of a whole model on other inputs, with nothing recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxdiff.core.inputs import Inputs

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Watched:
    """One call of a run. It is counted from the end, since a loop ahead of it may turn more often on other inputs."""

    operation: str
    later: int
    """How many calls of that operation follow it. This counts only in a run that never comes to its `line`."""
    line: tuple[str | None, int | None]
    later_in_line: int
    """Other inputs take other branches, as a mask with padding does, and so make other calls elsewhere."""


@dataclass(frozen=True)
class Trial:
    inputs: Inputs
    earlier: Inputs | None = None
    """The model is called on these first, and keeps what state that leaves."""
    weights: Arrays = field(default_factory=dict)
    """By name, in place of the model's own."""
    same_draws: bool = False
    """Random calls take their values from a stream that every framework shares."""
    float64: bool = False
    backward: Sequence[str] = ()
    """The paths of the outputs from which the parameters' gradients are taken."""
    watched: Sequence[Watched] = ()


@dataclass(frozen=True)
class TrialRun:
    outputs: Arrays
    gradients: Arrays = field(default_factory=dict)
    scores: Sequence[np.ndarray] = ()
    """The results of the watched calls, sorted, since each side may arrange them in its own way."""


@dataclass(frozen=True)
class StoredTrial:
    """What a capture keeps of a trial."""

    name: str
    trial: Trial
    outputs: Arrays
    rounding: float | None
    """How far the outputs are from those of the same model in float64, if it runs so."""
