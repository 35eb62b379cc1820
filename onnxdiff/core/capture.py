"""What one recorded run consists of. Plain immutable data, with no framework object in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

from onnxdiff.core.fragment import Fragment
from onnxdiff.core.mode import OBJECT
from onnxdiff.core.place import Place
from onnxdiff.core.trial import StoredTrial

Arguments = Mapping[str, Any]
"""A call's non-tensor arguments by name, as JSON values (tuples are lists, a dtype is its name)."""


@dataclass(frozen=True)
class Value:
    """One state of one tensor. An in-place write makes a new value."""

    name: str
    """Unique in its capture. A parameter's is its dotted path in the model."""
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["input", "parameter", "constant", "result"]
    """Parameters are the registered parameters and buffers. Constants are other tensors older than the run."""
    requires_grad: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Call:
    """One native operation as the user wrote it."""

    index: int
    place: Place
    arguments: Arguments
    inputs: tuple[str, ...]
    """Value names. The same value may stand twice."""
    roles: tuple[str, ...]
    """For each input, the framework's name of that argument or layer attribute, such as `weight` or `tensors.1`."""
    outputs: tuple[str, ...]
    fragment: Fragment | None = None
    """Takes `inputs` and gives `outputs`, both in order. None makes the call opaque."""
    opaque_reason: str | None = None
    random: bool = False
    """The call drew from a random generator."""
    follows_readout: bool = False
    """Its layer had already turned a tensor into a Python number, so a float argument may depend on the data."""


@dataclass(frozen=True)
class Readout:
    """A tensor that Python code turned into a truth value, a number, a list or an array, or left in an attribute."""

    value: str
    place: Place
    before_call: int
    """The index of the next call that was recorded."""


@dataclass(frozen=True)
class Remark:
    """Something about the recording itself that the report must pass on."""

    message: str
    place: Place | None = None
    hides_results: bool = False
    """The model returns something that was not compared, and may differ."""


@dataclass(frozen=True)
class Failure:
    """The exception that ended a run."""

    error: str
    call: Call
    """It has no results. Where Python code raised, it is named after the exception, and reads the line's tensors."""
    replays: bool = False
    """It is a native call, and can be tried again under its index."""
    words: tuple[str, ...] = ()
    """The names on a line of Python that raised."""
    in_loss: bool = False
    advice: str | None = None
    """About the inputs, where the model runs on others."""


@dataclass(frozen=True)
class Clipping:
    """A call that clipped the gradients, in the loop or inside the optimizer."""

    place: Place
    by: Literal["global norm", "norm", "value"]
    limit: float
    norm: float | None = None
    """Of all the model's gradients before it. None where no rank has them all."""


@dataclass(frozen=True)
class Accumulation:
    """The backward passes that lead to one optimizer step, of every call and on every rank."""

    gradients: Mapping[str, np.ndarray]
    """The weights', summed over those pieces of the batch, each times its scale."""
    scales: tuple[float, ...] = (1.0,)
    """What makes each piece's loss count as much as it does in the run that this one is compared with."""
    ranks: tuple[int, ...] = (0,)
    replicas: int = 1
    """How many pieces the ranks divide each call's samples into."""


@dataclass(frozen=True)
class Update:
    """The optimizer's step that followed a run. The arrays are by the names of the trained parameters."""

    place: Place
    settings: Mapping[str, tuple[str, Any]]
    """By meaning: the framework's name for it, and its value."""
    gradients: Mapping[str, np.ndarray]
    """As the optimizer used them: accumulated, reduced over the ranks, unscaled and clipped."""
    weights: Mapping[str, np.ndarray]
    """After the step. Empty where the recording ended before it."""
    calls: int = 1
    """How many calls of the model it accumulated."""
    reduction: Place | None = None
    """Where the user's own code reduced the gradients over the ranks."""
    before: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The weights before the step. This and `earlier` are filled in by reading a capture."""
    earlier: int = 0
    """How many steps came before it."""
    groups: Mapping[str, Mapping[str, Any]] | None = None
    """By meaning and name, what some weights get in place of `settings`. None where that is not known."""
    clipping: Clipping | None = None
    backward: Place | None = None
    """Where the loop started the last backward pass."""
    stale: bool = False
    """The weights still held gradients when the first backward pass began."""
    sharded: bool = False
    """This rank has only its own rows of `gradients` and `weights`. The others are zero."""
    accumulation: Accumulation | None = None
    """This and `previous` are filled in when two loops are compared."""
    previous: "Update | None" = None


@dataclass(frozen=True)
class Capture:
    """One eager run. Calls stand in the order they ran, and `calls[i].index == i`."""

    calls: tuple[Call, ...]
    values: Mapping[str, Value]
    """Includes the parameters that no call used."""
    tensors: Mapping[str, np.ndarray]
    """Read-only and memory-mapped, by value name."""
    inputs: Mapping[str, str]
    """Value names by path in the arguments: `0`, `1.boxes`, `attention_mask`."""
    outputs: Mapping[str, str]
    """Value names by path in the result, in order: `` for a lone tensor, `0`, `logits`, `1.hidden.0`."""
    environment: Mapping[str, str]
    """Has `framework`, `version` and `device`, then other library versions and settings."""
    readouts: tuple[Readout, ...] = ()
    remarks: tuple[Remark, ...] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    """For each parameter or attribute that the run wrote to, the name of its last value."""
    literals: Mapping[str, Any] | None = None
    """Text in the result and numbers in its objects, by path, and under `ATTRIBUTE` the plain attributes that changed.

    None where they were not recorded.
    """
    unsaved: tuple[str, ...] = ()
    """The buffers that a checkpoint leaves out."""
    gradients: Mapping[str, np.ndarray] | None = None
    """From one backward pass, for the values that it reached."""
    update: Update | None = None
    dynamic_axes: Mapping[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)
    """Those that an exported file declares, by name: each input's position in `inputs`, and its axis. Not stored."""
    trials: tuple[StoredTrial, ...] = ()
    """Only a capture that is stored has them."""
    replaced: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The weights that the calls ran with, where `tensors` has since been given another run's."""
    failure: Failure | None = None
    """The run raised after its last call, and has no outputs. Such a capture is never stored."""

    @property
    def places(self) -> list[Place]:
        """Equal for two runs that took one path."""
        return [call.place for call in self.calls]

    def object_around(self, path: str) -> str | None:
        """The start of the paths in the outermost object of the result that holds this path, if one does."""
        starts = (each.removesuffix(OBJECT) for each in self.literals or () if each.endswith(OBJECT))
        return min((start for start in starts if path.startswith(start)), key=len, default=None)
