"""Native runs of both models on other inputs or in the other mode, and how far their outputs are apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, rms, same_bits
from onnxdiff.core.capture import Capture
from onnxdiff.core.draws import is_mask, redrawn
from onnxdiff.core.graph import calls_behind
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.layout import Shape
from onnxdiff.core.mode import output_name
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.sides.side import Side
from onnxdiff.sides.variant import Variant


def traced(side: Side, variant: Variant) -> Capture | None:
    """None where the side cannot run so. Its earlier captures must not be read any more."""
    try:
        return side.trace_variant(variant)
    except NotEvaluable:
        return None


def fresh_inputs(inputs: Inputs, seeds: range) -> Iterator[Inputs]:
    """None for a model whose inputs are all masks."""

    def is_new(drawn: Inputs) -> bool:
        return not all(map(same_bits, inputs.arrays(), drawn.arrays()))

    for random in map(np.random.default_rng, seeds):
        draws = (inputs.map_arrays(partial(draw, random=random)) for draw in (redrawn, _in_range))
        yield from [drawn for drawn in draws if is_new(drawn)][:1]


@dataclass(frozen=True)
class Gaps:
    sizes: Mapping[str, float]
    """By output, relative to its size."""
    reached: frozenset[str] = frozenset()
    """The values of A behind those outputs."""


def output_gaps(a: Capture, b: Capture, axes: Sequence[Shape] = ()) -> Gaps:
    """Outputs with random draws behind them are left out. `axes` says how A arranges each of a list of outputs."""
    sizes, reached = {}, set[str]()
    orders = {str(position): order for position, order in enumerate(axes)}
    for pair in pair_outputs(a, b):
        if not (pair.a and pair.b):
            continue
        behind = calls_behind(a, [pair.a])
        if any(call.random for call in (*behind, *calls_behind(b, [pair.b]))):
            continue
        expected = b.tensors[pair.b]
        if (order := orders.get(pair.path)) and len(order) == expected.ndim:
            expected = expected.transpose(order)
        own, other = real(a.tensors[pair.a]).ravel(), real(expected).ravel()
        apart = gap(own, other) if own.size == other.size else np.array(np.inf)
        sizes[output_name(pair.path)] = rms(apart) / (rms(other) or 1) if np.isfinite(apart).all() else np.inf
        reached.update(name for call in behind for name in call.inputs)
    return Gaps(sizes, frozenset(reached))


def weights_read(capture: Capture) -> set[str]:
    return {name for call in capture.calls for name in call.inputs if capture.values[name].kind == "parameter"}


def _in_range(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For inputs that shuffling leaves as they are, such as one number, or tokens in rising order."""
    if not array.size or array.dtype == bool:
        return array
    if array.size > 1 and is_mask(array):
        return array
    if is_float(array.dtype):
        return np.asarray(real(array) * random.uniform(0.5, 1, array.shape)).astype(array.dtype)
    low = array.min() if array.min() < array.max() else min(array.min(), 0)
    return np.asarray(random.integers(low, array.max(), array.shape, array.dtype, endpoint=True))
