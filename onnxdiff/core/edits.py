"""Changes to the port's source that may remove a finding. `--patch` tries them, and keeps those that do.

An edit is a proposal. It says what should change at a recorded place, and `patching/` finds the text for that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.place import Place


@dataclass(frozen=True)
class Edit:
    place: Place
    """The port's call."""


@dataclass(frozen=True)
class SetArguments(Edit):
    """Give the call, or the layer that makes it, other arguments. A plain number beside an operator is one too."""

    old: Mapping[str, Any]
    new: Mapping[str, Any]


@dataclass(frozen=True)
class SetConstant(Edit):
    """Give a constant other values. `place` is the line that made it, or else one that reads it."""

    old: tuple[float, ...]
    """All its elements, in order."""
    new: tuple[float, ...]


@dataclass(frozen=True)
class KeepResult(Edit):
    """Assign the call's result, which is dropped, to its first operand."""


@dataclass(frozen=True)
class SwapOperands(Edit):
    """Exchange the call's two tensors."""


@dataclass(frozen=True)
class OtherOperand(Edit):
    """Give the call another variable."""

    made_at: Place | None = None
    """The call that made the right tensor, where that is known."""


@dataclass(frozen=True)
class AddOperand(Edit):
    """Join the call's result with a variable, as the reference's operator `op` does with a residual or a mask."""

    op: str
    made_at: Place | None = None
    """As in `OtherOperand`."""
    before: bool = False
    """As in `AddCall`."""


@dataclass(frozen=True)
class RemoveCall(Edit):
    """Put the call's operand in its place."""


@dataclass(frozen=True)
class ReplaceCall(Edit):
    """Call the port's counterpart of one of the reference's operations instead."""

    op: str
    arguments: Mapping[str, Any]
    """By their meanings, as `core/arguments.py` names them."""


@dataclass(frozen=True)
class AddCall(Edit):
    """Pass the call's result through the port's counterpart of one of the reference's operations."""

    op: str
    arguments: Mapping[str, Any]
    """As in `ReplaceCall`."""
    before: bool = False
    """Pass its operand through that, and not its result."""
