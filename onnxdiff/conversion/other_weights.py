"""Give both models other weights for a while, to see whether a map would convert other checkpoints too.

The runs so far say nothing of a weight that is constant, as a freshly built bias is, or that a map leaves out.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.formulas import sources_of
from onnxdiff.conversion.further_runs import weights_read
from onnxdiff.conversion.plan import Evaluated
from onnxdiff.core.arrays import is_constant, is_float, real, rms
from onnxdiff.core.capture import Capture
from onnxdiff.sides.side import Side


def untested(conversion: Conversion, b: Capture) -> list[str]:
    """The keys of B that ran, and that training would change. A constant buffer may be a mask, and is not one."""
    read, dropped = weights_read(b), set(conversion.left_over) - conversion.twins.keys()
    return [
        key
        for key, each in conversion.b.items()
        if key in read and is_float(b.values[key].dtype)
        if (key in dropped and b.values[key].requires_grad) or (each.trained and is_constant(b.tensors[key]))
    ]


@contextmanager
def other_weights(
    sides: tuple[Side, Side], a: Capture, b: Capture, conversion: Conversion, keys: Sequence[str]
) -> Iterator[None]:
    """B has other values for these keys, and A what the formulas make of them."""
    random = np.random.default_rng(0)

    def moved(array: np.ndarray) -> np.ndarray:  # By less than its size, so that a variance stays positive.
        return np.asarray(real(array) + random.uniform(-0.5, 0.5, array.shape) * (rms(array) or 1)).astype(array.dtype)

    drawn = {key: moved(b.tensors[key]) for key in keys}
    formulas = {key: x for key, x in conversion.formulas.items() if not drawn.keys().isdisjoint(sources_of(x))}
    kept = [{key: np.array(x.tensors[key]) for key in own} for x, own in ((a, formulas), (b, drawn))]
    try:
        sides[0].load_weights(Evaluated(formulas, a, replace(b, tensors=ChainMap(drawn, cast(Any, b.tensors)))))
        sides[1].load_weights(drawn)
        yield
    finally:
        for side, weights in zip(sides, kept, strict=True):
            side.load_weights(weights)
