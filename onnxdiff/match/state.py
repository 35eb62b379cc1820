"""What the walk and its repairs share, and the step that pairs one call's results by value."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Edge, Graph, alike
from onnxdiff.core.layout import Layout
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.cross_evaluation import CrossEvaluator
from onnxdiff.match.draws import masks_spelt_apart
from onnxdiff.match.identity import Operands, corresponding_operands, is_plain, same_stored
from onnxdiff.match.lookup import Lookup
from onnxdiff.match.region_builder import RegionBuilder
from onnxdiff.match.repeats import Repeats
from onnxdiff.match.similarity import SAME, Similarity, is_uniform, near
from onnxdiff.match.weights import Pairing

_MOST_CANDIDATES = 12
_MOST_READERS = 64
_MOST_STRANGERS = 16


class Matching:
    def __init__(
        self,
        a: Graph,
        b: Graph,
        sides: tuple[Evaluator, Evaluator],
        pairing: Pairing,
        weights: Mapping[str, np.ndarray],
        pinned: Iterable[tuple[Call, Call]],
    ) -> None:
        self.a, self.b, self.pairing = a, b, pairing
        self.links = RegionBuilder(a, b)
        self.cross = CrossEvaluator(self.links, sides[0], weights)
        self._sides, self._weights = sides, weights
        self.lookup, self._repeats = Lookup(b), Repeats(b)
        self.masks = masks_spelt_apart(a, b)
        # Two draws are equal only by chance, so a mask is paired as a whole, once it has been applied.
        self._drawn = [{x for pair in self.masks for call in pair[side].calls for x in call.outputs} for side in (0, 1)]
        self.confirmed: set[tuple[str, str, str]] = set()
        """Two values that a repair paired, and the later value that bore it out. Each counts once, so repairs end."""
        self.partners_a: dict[int, set[int]] = defaultdict(set)
        """For an anchor of A, a call that uses paired weights or that the user paired, the calls of B that do too."""
        self.partners_b: dict[int, set[int]] = defaultdict(set)
        # Experts are no anchors: the two sides may hand them other tokens, or the same ones in another order.
        anchors = [(pair.a.call, pair.b.call) for pair in pairing.pairs if pair.expert is None]
        for call_a, call_b in [*anchors, *pinned]:
            self.partners_a[call_a.index].add(call_b.index)
            self.partners_b[call_b.index].add(call_a.index)

    def force(self, a: str, b: str, layout: Layout, readers: Iterable[Call] = ()) -> None:
        """Make a region of two values that differ. What A computed from its own is then out of date."""
        self.links.link(a, b, layout, readers)
        self.cross.forget()
        self._repeats.forget_misses()

    def counterpart(self, call: Call, value: str) -> tuple[str, Similarity] | None:
        """The value of B that one of this call's results equals, unless a region holds that result already."""
        if value in self.a.parameter_views or value in self._drawn[0] or self.links.a.is_settled(value):
            return None
        if counterpart := self._identical(call, value):
            return counterpart, Similarity(Layout.flat(self.b.shape(counterpart)), 0.0)
        return self._counterpart(call, value)

    def link(self, a: str, b: str, similarity: Similarity) -> None:
        self.links.link(a, b, self._layout(a, b, similarity))
        self.cross.forget(self.links.regions[-1].a.calls)

    def _identical(self, call: Call, value: str) -> str | None:
        """The result of a call of B with the same form and the same operands."""
        feeds = [self.links.a.region_at(call.index, name) for name in call.inputs]
        if (first := next((index for index in feeds if index is not None), None)) is None:
            return None
        for other in islice(self.b.consumers[self.links.regions[first].b.output], _MOST_READERS):
            operands = corresponding_operands(self._sides, call, other)
            if operands is None or self.partners_a[call.index] != (
                {other.index} if self.partners_b[other.index] else set()
            ):
                continue
            counterpart = other.outputs[call.outputs.index(value)]
            is_open = counterpart in self.b.used_outputs(other) and not self.links.b.is_settled(counterpart)
            if is_open and all(self._same_operand(call, each) for each in operands):
                return counterpart
        return None

    def _same_operand(self, call: Call, operands: Operands) -> bool:
        if (index := self.links.a.region_at(call.index, operands.a)) is None:
            return same_stored(self._sides, self._weights, operands)
        region = self.links.regions[index]
        return region.b.output == operands.b and not operands.transposed and is_plain(self._sides, region)

    def _layout(self, a: str, b: str, similarity: Similarity) -> Layout:
        """Where the recorded values fit several layouts, run both sides on random ones, which fit only the true one."""
        if not similarity.rivals:
            return similarity.layout

        def leaf_b(key: str | int) -> np.ndarray:
            name = self.links.regions[key].b.output if isinstance(key, int) else key
            array = self.b.capture.tensors[name]
            if array.dtype.kind != "f" or name == key:
                return array
            return np.random.default_rng(zlib.crc32(name.encode())).uniform(0.1, 1, array.shape).astype(array.dtype)

        def leaf_a(key: str | int) -> np.ndarray:
            if isinstance(key, int):
                return self.links.regions[key].layout.to_a(leaf_b(key))
            return self._weights[key] if key in self._weights else self.a.capture.tensors[key]

        with suppress(NotEvaluable):
            [result_a] = self.links.a.subgraph(a).program.run(self._sides[0].plain, leaf_a)
            [result_b] = self.links.b.subgraph(b).program.run(self._sides[1].plain, leaf_b)
            similarity = near(result_a, result_b, (similarity.layout, *similarity.rivals)) or similarity
        return next((layout for layout in similarity.rivals if layout.keeps_order), similarity.layout)

    def _counterpart(self, call: Call, value: str) -> tuple[str, Similarity] | None:
        subgraph = self.links.a.subgraph(value)
        sources = {self.links.regions[index].b.output for index in subgraph.feeds.values()}
        start = max((self.b.producer[value].index for value in sources if value in self.b.producer), default=0)
        start = max([start, *(min(self.partners_a[c.index]) for c in subgraph.calls if self.partners_a[c.index])])
        anchors = {index for inner in subgraph.calls for index in self.partners_a[inner.index]}
        key = self._repeats.key(subgraph, start)
        if self._repeats.is_fruitless(key) or (array := self.cross.read(None, value)) is None:
            return None

        @cache
        def misfit(other: str) -> tuple[bool, ...]:
            own_anchors, own_sources = self._behind(other, anchors)
            return anchors != own_anchors, sources != own_sources, not alike(call, self.b.producer[other])

        if (expected := self._repeats.expected(key, start)) and self._is_open(other := expected[0]):
            same = near(array, self.b.capture.tensors[other], expected[1:])
            if same and same.distance <= SAME and not any(misfit(other)[:2]):
                return other, same
        found = self._search(array, start, misfit, anchored=bool(anchors), selected=value in self.a.sized_by_data)
        self._repeats.add(key, start, found)
        return found

    def _behind(self, value: str, expected: set[int]) -> tuple[set[int], set[str]]:
        """The anchors of B between a value and the regions, and the values of those regions.

        The walk gives up after many anchors that were not expected. A later step of a decoder has all others behind it.
        """
        frontier, strangers = self.links.b, set[int]()

        def is_cut(edge: Edge) -> bool:
            if edge[0] is not None and edge[0] not in expected and self.partners_b[edge[0]]:
                strangers.add(edge[0])
            return len(strangers) > _MOST_STRANGERS or frontier.region_at(*edge) is not None

        calls, cuts = self.b.between([(None, value)], is_cut)
        regions = [self.links.regions[index] for edge in cuts if (index := frontier.region_at(*edge)) is not None]
        return {call.index for call in calls if self.partners_b[call.index]}, {region.b.output for region in regions}

    def _is_open(self, value: str) -> bool:
        return value not in self._drawn[1] and not self.links.b.is_settled(value)

    def _search(
        self,
        array: np.ndarray,
        start: int,
        misfit: Callable[[str], tuple[bool, ...]],
        *,
        anchored: bool,
        selected: bool,
    ) -> tuple[str, Similarity] | None:
        # A condition that happens to keep every row gives a value that equals the whole on this input only.
        nearby = (x for x in self.lookup.around(array, start) if (x in self.b.sized_by_data) == selected)
        candidates, found = filter(self._is_open, nearby), []
        for candidate in self.lookup.equal(array, islice(candidates, _MOST_CANDIDATES)):
            if candidate[1].distance <= SAME and not any(misfit(candidate[0])):
                return candidate  # No later one could be better.
            found.append(candidate)
        if is_uniform(array):
            return next((candidate for candidate in found if not any(misfit(candidate[0]))), None)
        if anchored and array.dtype.kind in "biu":  # A few labels are easily equal to another step's by chance.
            found = [candidate for candidate in found if not misfit(candidate[0])[0]]
        least = min((similarity.distance for _, similarity in found), default=0)
        found = [candidate for candidate in found if candidate[1].distance <= max(4 * least, SAME)]
        return min(found, key=lambda candidate: misfit(candidate[0]), default=None) if len(found) != 1 else found[0]
