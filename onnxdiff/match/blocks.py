"""Repairs for the parts of a language model in which one fault upsets several values at once.

Substitution finds a fault by mending one value. A table is used on q and on k, heads are repeated in k and in v, and
in a mixture of experts the two sides may share no value at all. So these steps go by structure.
"""

from collections.abc import Container, Iterable

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Layout, possible_layouts
from onnxdiff.core.operations import label
from onnxdiff.match.aligned_calls import join_aligned
from onnxdiff.match.attention import find_attentions
from onnxdiff.match.similarity import is_uniform, near
from onnxdiff.match.substitution import try_values
from onnxdiff.match.unmatched import MOST_ATTEMPTS, Unmatched


def join_tables(unmatched: Unmatched) -> bool:
    """Both sides multiply equal values by a table, and the results differ: the tables do."""
    matching = unmatched.matching
    scaled_a, scaled_b = (
        [*_by_table(side.graph, side.computing)][:MOST_ATTEMPTS] for side in (unmatched.a, unmatched.b)
    )
    for a, value in scaled_a:
        array = matching.cross.read(a.index, value)
        for b, other in scaled_b if array is not None and not is_uniform(array) else ():
            assert array is not None
            tensor, ends = matching.b.capture.tensors[other], (a.outputs[0], b.outputs[0])
            found = array.size == tensor.size and near(array, tensor, possible_layouts(array.shape, tensor.shape))
            if found and ends[0] not in matching.links.a.by_value and ends[1] not in matching.links.b.by_value:
                matching.force(*ends, found.layout)
                return True
    return False


def _by_table(graph: Graph, calls: Iterable[Call]) -> Iterable[tuple[Call, str]]:
    """The products with a table, each with its other operand."""
    for call in calls:
        if label(call.place.op) == "mul" and (operands := table_operands(graph, call)):
            yield call, operands[1]


def table_operands(graph: Graph, call: Call) -> tuple[str, str] | None:
    """The table and the data, for a call that combines the two element by element."""
    if len(call.inputs) != 2:
        return None
    table, data = sorted(call.inputs, key=graph.tables.__contains__, reverse=True)
    fits = table in graph.tables and data not in graph.tables and graph.shape(data) == graph.shape(call.outputs[0])
    varies = sum(size > 1 for size in graph.shape(table)) > 1 and is_float(graph.capture.values[table].dtype)
    return (table, data) if fits and varies else None


def join_attention_operands(unmatched: Unmatched) -> bool:
    """Both sides attend, and their queries, keys or values differ already: each of those ends a region."""
    matching = unmatched.matching
    found = [find_attentions(side.graph, side.calls) for side in (unmatched.a, unmatched.b)]
    if not all(found):
        return False
    for chain_a, chain_b in zip(found[0][0].operands, found[1][0].operands, strict=True):
        open_a, open_b = matching.links.a, matching.links.b
        if any(map(open_a.is_settled, chain_a)) and any(map(open_b.is_settled, chain_b)):
            continue
        # Those nearest to the attention, before any scale, that have one shape. They lie the same way round.
        for a, b in ((a, b) for a in chain_a for b in chain_b if matching.a.shape(a) == matching.b.shape(b)):
            array, layout = matching.cross.read(None, a), Layout.flat(matching.b.shape(b))
            if a in open_a.by_value or array is None or array.shape != layout.shape:
                break
            if not near(array, matching.b.capture.tensors[b], possible_layouts(array.shape, array.shape)):
                before = Unmatched(matching, [a], [b])
                if not (join_aligned(before) or try_values(before)):
                    matching.force(a, b, layout)
                return True
            break
    return False


def join_experts(unmatched: Unmatched) -> bool:
    """The two sides hand their tokens to the experts in other ways: the whole mixture is one region."""
    matching, pairing = unmatched.matching, unmatched.matching.pairing
    calls = [call for call in unmatched.a.calls if call.index in pairing.experts_a]
    if not calls or all(map(matching.links.a.is_settled, matching.a.data_inputs(calls[0]))):
        return False
    a, b = (
        _exit(matching.a, unmatched.a.calls, pairing.experts_a),
        _exit(matching.b, unmatched.b.calls, pairing.experts_b),
    )
    if a is None or b is None or matching.a.size(a) != matching.b.size(b) or a in matching.links.a.by_value:
        return False
    matching.force(a, b, Layout.flat(matching.a.shape(a)))
    return True


def _exit(graph: Graph, calls: Iterable[Call], experts: Container[int]) -> str | None:
    """The first mixture's result: the last value before a residual, a shared expert or another layer comes in."""
    inside: dict[str, None] = {}
    for call in calls:
        if call.index not in experts and inside.keys().isdisjoint(call.inputs):
            continue
        others = [x for x in call.inputs if x not in inside and is_float(graph.capture.values[x].dtype)]
        if call.index not in experts and any(
            x in graph.parameter_views
            or (graph.size(x) == graph.size(call.outputs[0]) and not is_uniform(graph.capture.tensors[x]))
            for x in others
        ):
            return next(x for x in call.inputs if x in inside)
        inside |= dict.fromkeys(call.outputs)
    return next(reversed(inside), None)
