"""The ways in which hardware runs a product in less than float32."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

_DROPPED_BITS = 13
_HALF_STEP = 1 << (_DROPPED_BITS - 1)


@dataclass(frozen=True)
class ReducedPrecision:
    format: Literal["tf32", "float16", "bfloat16"]
    rounding: Literal["even", "away", "truncate"] = "even"
    """`even` and `away` both round to nearest, and differ at ties."""
    reach: Literal["weights", "operands", "result", "onward"] = "operands"
    """`result` rounds the bias and the result too. `onward` also keeps the calls after it in the format, as autocast
    does. `weights` is for measuring only: it is the part of the effect that does not depend on the layers before."""
    scale: float = 1.0
    """Values are scaled by this while they are rounded, which gives errors of the right size that are unrelated."""

    @property
    def stores(self) -> bool:
        return self.reach in ("result", "onward")

    def round(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != np.float32:
            return array
        if self.scale != 1:
            return np.asarray(self._round(np.asarray(array * np.float32(self.scale))) / np.float32(self.scale))
        return self._round(array)

    def _round(self, array: np.ndarray) -> np.ndarray:
        if self.format != "tf32":
            return array.astype(self.format).astype(np.float32)
        bits = array.view(np.uint32)
        if self.rounding == "even":
            bits = bits + ((bits >> _DROPPED_BITS) & 1) + (_HALF_STEP - 1)
        elif self.rounding == "away":
            bits = bits + _HALF_STEP
        return np.asarray(bits & np.uint32(2**32 - 2 * _HALF_STEP)).view(np.float32)


FAMILIES = (
    (
        ReducedPrecision("tf32", "away"),
        ReducedPrecision("tf32"),
        ReducedPrecision("float16"),
        ReducedPrecision("float16", reach="result"),
        ReducedPrecision("float16", reach="onward"),
    ),
    (
        ReducedPrecision("bfloat16"),
        ReducedPrecision("bfloat16", reach="result"),
        ReducedPrecision("bfloat16", reach="onward"),
    ),
    (ReducedPrecision("tf32", "truncate"),),
)
"""The modes of one family round nearly all weights alike. The likelier come first, and win where two fit equally."""
