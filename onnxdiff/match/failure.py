"""Match a run of A that raised. It has no outputs, so nothing says where in B it ends but the regions found so far."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from onnxdiff.core.capture import Call, Capture, Failure
from onnxdiff.core.graph import Graph, alike
from onnxdiff.core.operations import COMMUTATIVE, label
from onnxdiff.core.regions import Region
from onnxdiff.match.region_builder import Frontier
from onnxdiff.match.uses import Use

_LOOKED_AHEAD = 24  # calls of B past the last one that a region holds
_SPARE_LAYERS = 8  # that B may have where A has none


def loose_ends(capture: Capture) -> list[str]:
    """The results that no call had read yet, and the operands of the one that raised."""
    assert capture.failure is not None
    read = {value for call in capture.calls for value in call.inputs}
    results = [value for call in capture.calls for value in call.outputs]
    return [value for value in results if value not in read or value in capture.failure.call.inputs]


def as_far_as(own: Mapping[int, list[Use]], other: Mapping[int, list[Use]], *, spare: bool) -> dict[int, list[Use]]:
    """B's first uses of weights, until its matrices hold as many numbers as those that A got to."""

    def size(uses: Iterable[Use]) -> int:
        return sum(use.piece.size for use in uses if use.kind == "matrix")

    calls, left, count = sorted(other), sum(map(size, own.values())), 0
    while left > 0 and count < len(calls):
        left -= size(other[calls[count]])
        count += 1
    if spare:
        count = max(count, len(own)) + _SPARE_LAYERS
    return {index: other[index] for index in calls[:count]}


def next_calls(b: Graph, regions: Sequence[Region], open_in_a: int) -> list[Call]:
    """The calls of B that no region holds, up to a little past where A stopped."""
    held = {call.index for region in regions for call in region.b.calls}
    later = [call.index for call in b.calls if call.index > max(held, default=-1)][: open_in_a + _LOOKED_AHEAD]
    return [call for call in b.calls if call.index not in held and call.index <= max([*held, *later], default=-1)]


def _shared_ending(module: str, other: str) -> int:
    """How many names two paths end with alike. One side may wrap its model in another layer."""
    pairs = zip(module.split(".")[::-1], other.split(".")[::-1], strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])


class Meeting:
    """The call of B that stands where A raised, and the operands that the two have in common."""

    def __init__(self, a: Graph, b: Graph, regions: Sequence[Region], failure: Failure) -> None:
        self._regions, self._a, self._b = regions, Frontier(a), Frontier(b)
        for region in reversed(regions):
            self._a.by_value[region.a.output] = self._b.by_value[region.b.output] = region.index
        own = failure.call
        behind, sources = self._behind(self._a, own.inputs)
        last_held = max((call.index for region in regions for call in region.b.calls), default=-1)
        repeats = sum(alike(call, own) for call in behind)

        def is_alike(call: Call) -> bool:
            return alike(own, call) if failure.replays else label(call.place.op) in map(label, failure.words)

        def fit(call: Call) -> tuple[object, ...]:
            calls, fed = self._behind(self._b, call.inputs)
            return (
                not sources or not sources.isdisjoint(fed),
                is_alike(call) and (fed <= sources or fed >= sources),
                fed == sources and bool(fed),
                bool(call.inputs) or (not own.inputs and is_alike(call)),
                _shared_ending(call.place.module, own.place.module),
                is_alike(call) and sum(alike(each, call) for each in calls) == repeats,
                call.index > last_held,
                -call.index,
            )

        held = {call.index for region in regions for call in region.a.calls}
        self.call = max(next_calls(b, regions, len(a.calls) - len(held)), key=fit, default=None)
        self.same_operation = self.call is not None and failure.replays and all(fit(self.call)[:2])
        self.operands = self._operands(own, self.call) if self.call and self.same_operation else {}
        """By the position of A's operand, B's value."""

    def _operands(self, own: Call, other: Call) -> dict[int, str]:
        positions = [at for at, value in enumerate(own.inputs) if value not in self._a.graph.parameter_views]
        values = self._b.graph.data_inputs(other)
        if len(positions) != len(values):
            return {}

        def shared_sources(pairs: Mapping[int, str]) -> int:
            return sum(
                self._behind(self._a, [own.inputs[at]])[1] == self._behind(self._b, [value])[1]
                for at, value in pairs.items()
            )

        orders = [values, values[::-1]] if label(own.place.op) in COMMUTATIVE else [values]
        return max((dict(zip(positions, order, strict=True)) for order in orders), key=shared_sources)

    def _behind(self, frontier: Frontier, values: Iterable[str]) -> tuple[list[Call], set[str]]:
        """The open calls that lead to these values, and B's names for the values that they start from."""
        calls, feeds = frontier.open_calls((None, value) for value in values)
        return calls, {self._regions[index].b.output for index in feeds.values()}
