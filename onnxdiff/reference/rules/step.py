"""What a rule is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from onnxdiff.reference.arithmetic import Arithmetic, constant
from onnxdiff.reference.bounded import Bounded


class NoRule(Exception):
    """The rule does not cover this form of its operator, which is left to the estimate."""


class Factor(Protocol):
    def __call__(self, x: Bounded, role: str = "") -> Bounded:
        """What happens to an operand of a convolution or matrix product before it is multiplied."""


def unchanged(x: Bounded, role: str = "") -> Bounded:
    return x


@dataclass(frozen=True)
class Step:
    """One node with its operands."""

    op: str
    operands: Sequence[Any]
    """Each is a `Bounded`, a list of them for a sequence, or None where it was left out."""
    attributes: Mapping[str, Any]
    outputs: int
    arithmetic: Arithmetic
    factor: Factor

    @property
    def x(self) -> Bounded:
        return self.operands[0]

    def optional(self, position: int) -> Bounded | None:
        return self.operands[position] if position < len(self.operands) else None

    def number(self, name: str, default: float) -> Bounded:
        """A float attribute. ONNX stores it as float32, whatever the tensors' dtype."""
        return constant(np.array(self.attributes.get(name, default), np.float32), "float32")


Rule = Callable[[Step], Bounded | tuple[Any, ...]]
