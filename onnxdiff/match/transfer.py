"""Carry B's weights over to A through the pairing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from onnxdiff.core.arrays import same_values
from onnxdiff.core.capture import Capture
from onnxdiff.match.weights import WeightPair


def both_pieces(pair: WeightPair, a: Capture, b: Capture) -> tuple[np.ndarray, np.ndarray]:
    """The two sides' values for a pair that fits, in one arrangement."""
    assert pair.layout is not None
    return pair.a.piece.read(a.tensors), pair.layout.to_a(pair.b.piece.read(b.tensors))


def differing(pairs: Iterable[WeightPair], a: Capture, b: Capture) -> list[WeightPair]:
    return [pair for pair in pairs if pair.layout and not same_values(*both_pieces(pair, a, b))]


class TransferredWeights(Mapping[str, np.ndarray]):
    """Those of A's parameters that the pairs touch, with B's values in them. Each is made when it is asked for."""

    def __init__(self, pairs: Iterable[WeightPair], a: Capture, b: Capture) -> None:
        self._a, self._b = a, b
        self._pairs: dict[str, list[WeightPair]] = defaultdict(list)
        for pair in pairs:
            if pair.layout:
                self._pairs[pair.a.piece.parameter].append(pair)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        own, first = self._a.tensors[name], self._pairs[name][0]
        if first.a.piece.index is None and not first.a.piece.transposed:
            return np.asarray(both_pieces(first, self._a, self._b)[1], own.dtype, order="C")
        parameter = np.array(own, order="C")
        # Where A ties what B keeps apart, the first use decides.
        for pair in reversed(self._pairs[name]):
            pair.a.piece.write(parameter, both_pieces(pair, self._a, self._b)[1])
        return parameter

    def __contains__(self, name: object) -> bool:
        return name in self._pairs

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)
