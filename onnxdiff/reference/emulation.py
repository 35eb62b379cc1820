"""A fragment as hardware computes it when it multiplies in a narrower format and accumulates in float32."""

from collections.abc import Sequence

import numpy as np

from onnxdiff.core.arrays import gap
from onnxdiff.core.fragment import Fragment
from onnxdiff.reference import formats
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.rules import products

FORMATS = ("tf32", "float16", "bfloat16")
_HAIR = 2.0**-40


def can_emulate(fragment: Fragment) -> bool:
    """Whether it has a convolution or a matrix product, without which emulation changes nothing."""
    return not products.RULES.keys().isdisjoint(fragment.op_types)


def emulate(fragment: Fragment, inputs: Sequence[Bounded], precision: str) -> tuple[Bounded, ...]:
    """Evaluate with the operands of every product rounded to one of `FORMATS`. The bounds cover the accumulation."""
    return evaluate(fragment, inputs, native=True, factor=lambda operand: rounded(operand, precision))


def rounded(x: Bounded, precision: str) -> Bounded:
    """Rounded to nearest. An element at a tie, or within its error of one, may go either way."""
    with np.errstate(all="ignore"):
        value = formats.round_to(x.value, precision)
        # NumPy rounds to bfloat16 by way of float32, which would swallow a finer step.
        hair = formats.unit_roundoff("float32") * 2 if precision == "bfloat16" else _HAIR
        reach = x.radius + hair * np.where(np.isfinite(x.value), np.abs(x.value), 0.0)
        low, high = (formats.round_to(x.value + offset, precision) for offset in (-reach, reach))
        return Bounded(value, np.maximum(gap(low, value), gap(high, value)))
