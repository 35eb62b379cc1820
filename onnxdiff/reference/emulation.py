"""A fragment as hardware computes it when it multiplies in a narrower format and accumulates in float32."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.core.fragment import Fragment
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.rules import products, recurrent

_HAIR = 2.0**-40


@dataclass(frozen=True)
class Emulation:
    format: str
    truncates: bool = False
    """A tensor core that is handed float32 ignores the last bits. Most kernels round to nearest first."""
    spared: tuple[str, ...] = ()
    """The operands of a recurrent layer that stay in float32, as where only its inputs go through a tensor core."""

    def __str__(self) -> str:
        return f"{'Truncating' if self.truncates else 'Rounding'} its operands to {formats.FORMAT_NAMES[self.format]}"

    def round(self, array: np.ndarray) -> np.ndarray:
        if self.truncates:
            return formats.truncate_bits(np.asarray(array, np.float64), tolerances.PRECISION[self.format])
        return formats.round_to(array, self.format)

    def factor(self, x: Bounded, role: str = "") -> Bounded:
        """An element at a tie, or within its error of one, may go either way."""
        if role in self.spared:
            return x
        with np.errstate(all="ignore"):
            value = self.round(x.value)
            # NumPy rounds to bfloat16 by way of float32, which would swallow a finer step.
            hair = formats.unit_roundoff("float32") * 2 if self.format == "bfloat16" else _HAIR * (not self.truncates)
            reach = x.radius + hair * np.where(np.isfinite(x.value), np.abs(x.value), 0.0)
            low, high = (self.round(x.value + offset) for offset in (-reach, reach))
            return Bounded(value, np.maximum(gap(low, value), gap(high, value)))


EMULATIONS = (Emulation("tf32"), Emulation("float16"), Emulation("bfloat16"), Emulation("tf32", truncates=True))
_IN_PART = tuple(
    Emulation("tf32", truncates, spared)
    for truncates in (False, True)
    for spared in ((recurrent.STATE,), (recurrent.STATE, recurrent.STATE_WEIGHT))
)


def is_recurrent(fragment: Fragment) -> bool:
    return not recurrent.RULES.keys().isdisjoint(fragment.op_types)


def can_emulate(fragment: Fragment) -> bool:
    """Whether it has a convolution, a matrix product or a recurrence, without which emulation changes nothing."""
    return not {*recurrent.RULES, *products.RULES, "DeformConv"}.isdisjoint(fragment.op_types)


def emulations(fragments: Sequence[Fragment]) -> tuple[Emulation, ...]:
    """Those worth trying, the likelier first."""
    return EMULATIONS + _IN_PART * any(map(is_recurrent, fragments))


def emulate(fragment: Fragment, inputs: Sequence[Bounded], emulation: Emulation) -> tuple[Bounded, ...]:
    """Evaluate with the operands of every product narrowed. The bounds cover the accumulation."""
    return evaluate(fragment, inputs, native=True, factor=emulation.factor)
