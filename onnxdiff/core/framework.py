"""What a converter says of its framework in words and tables, without importing it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxdiff.core.operations import label

_PRODUCTS = {"conv": "conv", "convtranspose": "conv", "gru": "rnn", "lstm": "rnn", "rnn": "rnn"}
_TF32_ANYWHERE = "Set the environment variable NVIDIA_TF32_OVERRIDE=0 before the process starts."


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Spelling:
    """An argument that states `meaning` under another name, or in other terms."""

    name: str
    meaning: str
    read: Callable[[Any], Any] = _same
    write: Callable[[Any], Any] = _same
    operation: str | None = None

    @property
    def is_alias(self) -> bool:
        """Whether only the name differs."""
        return self.read is _same


@dataclass(frozen=True)
class LayerSyntax:
    """For a framework whose built-in layers are recorded as calls, and so must be built in a script."""

    tensors: re.Pattern[str]
    """The roles that are a layer's attributes. The others are arguments of its `forward`."""
    forward_arguments: Callable[[str], Collection[str]]
    """Given the layer's class."""
    optional_tensors: Mapping[str, tuple[re.Pattern[str], set[str]]]
    """The constructor's argument that leaves a tensor out, the layers that have it, and the tensor's roles."""


@dataclass(frozen=True)
class Syntax:
    """How to write a framework's calls in a script. The strings are templates for `str.format`."""

    tensor: str
    dtype: str
    cast: str
    array: str
    gradient_flag: tuple[str, str]
    """A statement that switches a tensor's gradient off, and one that switches it on."""
    has_gradient: str
    device: str
    accelerator: str
    """What the framework calls `cuda` in a device's name."""
    exporter: str
    seed: str
    parameter: str
    """Statements that make `weight` of an array."""
    parameters: str
    set_rate: str
    properties: frozenset[str]
    """The tensor's attributes that are recorded as calls."""
    as_written: Callable[[str, list[str]], tuple[str, list[str]]]
    """From a recorded operation and its operands' roles to the function that a script calls, and its roles."""
    always_names_device: bool = False
    strided: str = "{}.as_strided({shape}, {strides}, {offset})"
    """A view of a flat tensor. It may also use `bytes`, the offset in bytes."""
    layers: LayerSyntax | None = None
    nested_results: Mapping[str, str] = field(default_factory=dict)
    operator_methods: Mapping[str, Mapping[str, int | None]] = field(default_factory=dict)
    """Methods as which operators are recorded, with the arguments under which the method is just the operator."""
    foreign_operators: str | None = None
    """A pattern for the operators that other libraries register."""
    own_export: tuple[str, str] | None = None
    """The base class of a model, and statements that export `Calls` and run the export on `inputs()`."""
    clipping: tuple[str, str] | None = None
    """For optimizers that clip: a pattern for the name of that setting, and the code that its groups fill in."""


@dataclass(frozen=True)
class SavedProgram:
    """A framework's inference files, which are judged through their translation into ONNX."""

    files: Callable[[Path], Sequence[Path]]
    """Those that a name stands for, the program first. None if it is no such name."""
    script: str
    """A module. `translate PROGRAM` writes `model.onnx`, and `run PROGRAM` turns `inputs.npz` into `outputs.npz`."""
    packages: tuple[str, ...]
    """Those that the script needs. The last one translates."""
    advice: str


@dataclass(frozen=True)
class Framework:
    """It improves messages and reproducers. No verdict rests on it, and a converter need not have one."""

    name: str
    title: str
    tf32_switches: Mapping[str, str] = field(default_factory=dict)
    """How to turn TF32 off for `conv`, `rnn` and `matmul`."""
    autocast_switch: str = "Run this layer in float32."
    determinism: str = "Turn on the framework's deterministic kernels."
    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The keys of its environment that decide each topic of `diagnose/notes/settings.py`."""
    initialisers: Mapping[str, str] = field(default_factory=dict)
    """Templates for `constant` (value), `uniform` (low, high), `normal` (mean, std) and `truncated` (all four)."""
    momentum_is_kept_share: bool = False
    syntax: Syntax | None = None
    program: SavedProgram | None = None
    spellings: Sequence[Spelling] = ()
    """Its arguments whose names mean something else in another framework."""
    built_in: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By operation: what another framework lets the user choose, and this one has fixed."""
    takes_aliases: bool = False
    """It takes other frameworks' keywords too, and refuses its own beside them."""
    rounds_like_torch: bool = False
    """On a GPU, whatever its setting for the topic `compatible` says."""

    def full_precision(self, op: str, precision: str) -> str:
        """How to make this operation run in float32."""
        if precision != "tf32":
            return self.autocast_switch
        return self.tf32_switches.get(_PRODUCTS.get(label(op), "matmul"), _TF32_ANYWHERE)
