"""End a region at two aligned calls whose results differ."""

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import alike
from onnxdiff.core.layout import Layout, natural_layouts
from onnxdiff.core.operations import COMMUTATIVE, label
from onnxdiff.match.similarity import near
from onnxdiff.match.unmatched import MOST_ATTEMPTS, Unmatched, carried

_ACTIVATION_NODES = {"Relu", "Clip", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Erf", "Softmax"}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "neg", "matmul", "concat"}


def join_aligned(unmatched: Unmatched) -> bool:
    """Two calls get equal operands, and what follows them is aligned too: they are the fault."""

    # A mask that the sides spell differently hangs on the oldest region, the input. Leave it until last.
    def newest_source(pair: tuple[Call, Call]) -> int:
        _, feeds = unmatched.matching.links.a.open_calls((pair[0].index, value) for value in pair[0].inputs)
        return max(feeds.values(), default=-1)

    candidates = [
        (a, b)
        for a, b in unmatched.aligned[:MOST_ATTEMPTS]
        if _ends_alike(unmatched, a, b) and _same_operands(unmatched, a, b)
    ]
    return any(_join(unmatched, a, b) for a, b in sorted(candidates, key=newest_source, reverse=True))


def join_last(unmatched: Unmatched) -> bool:
    """Where A raised, nothing follows two calls. Arithmetic and masks may be spelt otherwise, and stay open."""
    pairs = [(a, b) for a, b in unmatched.aligned if alike(a, b) and label(a.place.op) not in _ARITHMETIC]
    pairs = [
        (a, b) for a, b in pairs if not unmatched.a.graph.tables.issuperset(a.inputs) or unmatched.are_anchors(a, b)
    ]
    return any(_same_operands(unmatched, a, b) and _join(unmatched, a, b) for a, b in pairs[:MOST_ATTEMPTS])


def _ends_alike(unmatched: Unmatched, a: Call, b: Call) -> bool:
    """Whether the two results play the same part. If one call goes a step further than the other, they do not."""
    if unmatched.is_goal(a, b):
        return False
    if unmatched.are_anchors(a, b) and alike(a, b) and _activations(a) == _activations(b):
        return True
    next_a = {call.index for call in unmatched.a.graph.next_computing(a)}
    next_b = {call.index for call in unmatched.b.graph.next_computing(b)}
    aligned = [(x, y) for x, y in unmatched.aligned if x.index in next_a and y.index in next_b]
    open_a, open_b = ({call.index for call in side.computing} for side in (unmatched.a, unmatched.b))
    return len(aligned) == len(next_a & open_a) == len(next_b & open_b) > 0


def _same_operands(unmatched: Unmatched, a: Call, b: Call) -> bool:
    operands_a, operands_b = unmatched.a.graph.data_inputs(a), unmatched.b.graph.data_inputs(b)
    orders = [operands_b, operands_b[::-1]] if label(a.place.op) in COMMUTATIVE else [operands_b]
    return bool(operands_a) == bool(operands_b) and any(
        all(_operand_layout(unmatched, a, x, y) for x, y in zip(operands_a, order, strict=False)) for order in orders
    )


def _operand_layout(unmatched: Unmatched, reader: Call, a: str, b: str) -> Layout | None:
    array, other = unmatched.matching.cross.read(reader.index, a), unmatched.b.graph.capture.tensors[b]
    similarity = None if array is None else near(array, other, natural_layouts(array.shape, other.shape))
    return similarity.layout if similarity else None


def _join(unmatched: Unmatched, a: Call, b: Call, *, reshaping: bool = True) -> bool:
    links = unmatched.matching.links
    joined = False
    operands = zip(unmatched.a.graph.data_inputs(a), unmatched.b.graph.data_inputs(b), strict=False)
    inherited = next((_operand_layout(unmatched, a, x, y) for x, y in operands), None)
    for value_a, value_b in zip(a.outputs, b.outputs, strict=False):
        used = value_a in unmatched.a.graph.used_outputs(a) and value_b in unmatched.b.graph.used_outputs(b)
        if not used or value_a in links.a.by_value or value_b in links.b.by_value:
            continue
        layouts = unmatched.layouts(value_a, value_b, inherited)
        if layouts or (reshaping and not _is_packed(unmatched, a, b)):
            shape = unmatched.b.graph.shape(value_b)
            unmatched.matching.force(value_a, value_b, layouts[0] if layouts else carried(inherited, shape))
            joined = True
    return joined


def _is_packed(unmatched: Unmatched, a: Call, b: Call) -> bool:
    return len(unmatched.matching.partners_a[a.index]) > 1 or len(unmatched.matching.partners_b[b.index]) > 1


def join_anchors(unmatched: Unmatched) -> bool:
    """Where nothing can be confirmed, two anchors end a region all the same, so that it cannot grow without limit."""
    anchors = [(a, b) for a, b in unmatched.aligned if unmatched.are_anchors(a, b) if not unmatched.is_goal(a, b)]
    return any(_join(unmatched, a, b, reshaping=alike(a, b)) for a, b in anchors)


def _activations(call: Call) -> set[str]:
    return _ACTIVATION_NODES.intersection(call.fragment.op_types) if call.fragment else set()
