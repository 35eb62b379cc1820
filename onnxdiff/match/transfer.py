"""Carry B's weights over to A through the pairing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.views import View, Viewable
from onnxdiff.match.weights import WeightPair


def both_pieces(pair: WeightPair, a: Capture, b: Capture) -> tuple[np.ndarray, np.ndarray]:
    """The two sides' values for a pair that fits, in one arrangement."""
    assert pair.layout is not None
    return pair.a.piece.read(a.tensors), pair.layout.to_a(pair.b.piece.read(b.tensors))


def both_views(pair: WeightPair, a: Capture, b: Capture) -> tuple[View, View]:
    """The same, unread, and arranged as A stores a whole parameter."""
    assert pair.layout is not None
    own, other = pair.a.piece.view(a.tensors), pair.b.piece.view(b.tensors).arranged(pair.layout)
    return (own.T, other.T) if pair.a.piece.is_whole and pair.a.piece.transposed else (own, other)


def differing(pairs: Iterable[WeightPair], a: Capture, b: Capture) -> list[WeightPair]:
    return [pair for pair in pairs if pair.layout and not View.has_values_of(*both_views(pair, a, b))]


class TransferredWeights(Viewable):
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
        if (first := self._pairs[name][0]).a.piece.is_whole:
            return np.asarray(both_views(first, self._a, self._b)[1].read(), self._a.values[name].dtype, order="C")
        parameter = np.array(self._a.tensors[name], order="C")
        # Where A ties what B keeps apart, the first use decides.
        for pair in reversed(self._pairs[name]):
            pair.a.piece.write(parameter, both_pieces(pair, self._a, self._b)[1])
        return parameter

    def view(self, name: str) -> View:
        if (first := self._pairs[name][0]).a.piece.is_whole:
            own, other = both_views(first, self._a, self._b)
            if other.is_held and own.dtype == other.dtype:
                return other
        return View(self[name])

    def __contains__(self, name: object) -> bool:
        return name in self._pairs

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)
