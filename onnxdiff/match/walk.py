"""Cut two graphs into regions, in one walk along A.

Each call of A is run on B's values. Where its result equals a value of B, up to a layout, the two end a region. That
pairs fused with written-out forms and any layout with any other, with no table of spellings. Behind a fault nothing is
equal, and the walk notices at the next anchor. It then makes one region of values that differ, and goes on from B's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Layout, natural_layouts
from onnxdiff.core.place import is_inside
from onnxdiff.core.regions import Region
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.aligned_calls import join_aligned, join_anchors, join_last
from onnxdiff.match.blocks import join_attention_operands, join_experts, join_tables
from onnxdiff.match.failure import next_calls
from onnxdiff.match.outputs import OutputPair, cached_values
from onnxdiff.match.similarity import SAME, nearest
from onnxdiff.match.state import Matching
from onnxdiff.match.substitution import try_values
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.unmatched import Unmatched
from onnxdiff.match.weights import Pairing

_REPAIRS = (join_experts, join_tables, join_aligned, join_attention_operands, try_values, join_anchors)


def find_regions(
    a: Graph,
    b: Graph,
    sides: tuple[Evaluator, Evaluator],
    pairing: Pairing,
    outputs: Sequence[OutputPair],
    pinned_modules: Sequence[tuple[str, str]] = (),
    cuts: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> tuple[Region, ...]:
    """Regions in an order in which each comes after those that feed it. `cuts` are values of A and B that end one."""
    weights = TransferredWeights(differing(pairing.pairs, a.capture, b.capture), a.capture, b.capture)
    pinned = [pair for x, y in pinned_modules for pair in zip(_last_calls(a, x), _last_calls(b, y), strict=False)]
    matching = Matching(a, b, sides, pairing, weights, [*pinned, *pairing.anchors])
    for path, value in a.capture.inputs.items():
        if (other := b.capture.inputs.get(path)) is not None:
            matching.links.link(value, other, Layout.flat(b.shape(other)))
    masks = {x.calls[-1].outputs[0]: y.calls[-1].outputs[0] for x, y in matching.masks}
    for done, call in enumerate(a.calls):
        progress(f"Matching the graphs: {done / len(a.calls):.0%}")
        for value in (value for value in (*call.inputs, *call.outputs) if cuts and value in cuts):
            _cut(matching, call, value, (cuts or {})[value])
        if matching.partners_a[call.index]:
            _catch_up(matching, call)
        for value in (value for value in call.outputs if value in masks):
            layouts = natural_layouts(a.shape(value), b.shape(masks[value]))
            matching.force(value, masks[value], layouts[0] if layouts else Layout.flat(b.shape(masks[value])))
        _link_by_value(matching, call)
    compared = [(pair, pair.a, pair.b) for pair in outputs if pair.a is not None and pair.b is not None]
    caches = (cached_values(a), cached_values(b)) if len(compared) > 1 else (set(), set())
    for pair, value, other in compared:
        _repair(matching, [value], [other], lambda: True)
        layout = Layout.flat(b.shape(other))
        if {a.shape(value), b.shape(other)} == {(), (1,)}:  # Two ways to hold one number, such as a loss.
            layout = Layout.flat(a.shape(value))
        elif value in caches[0] and other in caches[1] and (array := matching.cross.read(None, value)) is not None:
            best = nearest(array, b.capture.tensors[other], natural_layouts(array.shape, b.shape(other)))
            layout = best.layout if best else layout
        known = matching.links.a.by_value.get(value)
        region = None if known is None else matching.links.regions[known]
        if not (region and region.b.output == other and region.layout == layout):
            matching.links.add(value, other, layout, pair.path)
    if a.capture.failure:
        _repair_loose_ends(matching)
    return tuple(matching.links.regions)


def _repair_loose_ends(matching: Matching) -> None:
    """No anchor and no output follows the last calls before an error, so nothing else would notice a fault there."""
    links = matching.links
    while calls := links.a.open_calls((None, value) for value in matching.a.outputs)[0]:
        ahead = next_calls(matching.b, links.regions, len(calls))
        unmatched = Unmatched(matching, matching.a.outputs, [value for call in ahead for value in call.outputs])
        if not join_last(unmatched):
            return
        for call in calls:
            _link_by_value(matching, call)


def _link_by_value(matching: Matching, call: Call) -> None:
    for value in matching.a.used_outputs(call):
        found = matching.counterpart(call, value)
        # A concatenation of branches with a small fault each is nearly equal. Give each fault a region of its own.
        while found and found[1].distance > SAME and join_aligned(Unmatched(matching, [value], [found[0]])):
            for earlier in matching.links.a.subgraph(value).calls[:-1]:
                _link_by_value(matching, earlier)
            found = matching.counterpart(call, value)
        if found and not _is_early(matching, value, found[0]):
            matching.link(value, *found)


def _is_early(matching: Matching, value: str, other: str) -> bool:
    """A file spells one layer as several nodes. Before a gain of ones or a bias of zeros, it is equal already."""
    readers = matching.a.consumers[value]
    if len(readers) != 1 or not readers[0].place.op.startswith("onnx."):
        return False
    return matching.b.producer[other].index in matching.partners_a[readers[0].index]


def _catch_up(matching: Matching, anchor: Call) -> None:
    """Before an anchor, every earlier one must be in a region, but for those that stand for the same call of B."""
    partners = matching.partners_a[anchor.index]

    def overdue() -> bool:
        calls, _ = matching.links.a.open_calls((anchor.index, value) for value in anchor.inputs)
        earlier = (matching.partners_a[call.index] for call in calls)
        return any(others and others.isdisjoint(partners) for others in earlier) or not _links_next(matching, anchor)

    if overdue():
        goal_b = [v for i in partners for v in _results(matching.b, matching.b.capture.calls[i], matching.partners_b)]
        _repair(matching, _results(matching.a, anchor, matching.partners_a), goal_b, overdue)


def _links_next(matching: Matching, anchor: Call) -> bool:
    """False if the anchor's operands cannot even be computed, as behind a reshape to a shape that no longer fits."""
    return all(matching.cross.read(anchor.index, value) is not None for value in matching.a.data_inputs(anchor))


def _repair(matching: Matching, goal_a: Sequence[str], goal_b: Sequence[str], needed: Callable[[], bool]) -> None:
    while needed():
        unmatched = Unmatched(matching, goal_a, goal_b)
        if not any(repair(unmatched) for repair in _REPAIRS):
            return
        for call in matching.links.a.open_calls((None, value) for value in goal_a)[0]:
            _link_by_value(matching, call)


def _results(graph: Graph, anchor: Call, partners: Mapping[int, set[int]]) -> list[str]:
    """An anchor's results, also once they are cut up, or have passed the other calls that share its partner."""
    results = graph.used_outputs(anchor)
    for value in results:
        for call in graph.consumers[value]:
            if not graph.computes(call) or partners[call.index] & partners[anchor.index]:
                results.extend(result for result in graph.used_outputs(call) if result not in results)
    return results


def _last_calls(graph: Graph, module: str) -> Iterator[Call]:
    """For each time that a module ran, its last call that computes."""
    runs: dict[int, Call] = {}
    count, was_inside = 0, False
    for call in graph.calls:
        inside = is_inside(call.place.module, module)
        count, was_inside = count + (inside and not was_inside), inside
        if inside and graph.computes(call):
            runs[count] = call
    return iter(runs.values())


def _cut(matching: Matching, call: Call, a: str, b: str) -> None:
    known = matching.links.a.region_at(call.index, a)
    if known is None or matching.links.regions[known].b.output != b:
        layouts = natural_layouts(matching.a.shape(a), matching.b.shape(b))
        best = nearest(matching.a.capture.tensors[a], matching.b.capture.tensors[b], layouts)
        matching.force(a, b, best.layout if best else Layout.flat(matching.b.shape(b)), [call])
