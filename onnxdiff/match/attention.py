"""Find attention in a graph, whether it is written out or one fused call."""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, casts
from onnxdiff.core.operations import label

_MOST_STEPS = 10  # calls between a softmax and the products on either side of it


@dataclass(frozen=True)
class Attention:
    """In a fused call, all three calls are that one."""

    product: Call
    """Of queries and keys."""
    softmax: Call
    mixing: Call
    """The product of the softmax's result and the values."""
    between: tuple[Call, ...]
    """The calls from `product` to `softmax`, which scale and mask."""
    operands: tuple[list[str], ...]
    """The queries, the keys and the values, each followed by what it is a rearrangement of. Scales are left out."""
    scales: tuple[Call, ...] = ()
    """The calls that multiply the queries, the keys or their product by a number."""

    @property
    def fused(self) -> bool:
        return self.product is self.softmax


def find_attentions(graph: Graph, calls: Iterable[Call]) -> list[Attention]:
    listed = list(calls)
    inside, found = {call.index for call in listed}, []
    for call in listed:
        name = label(call.place.op)
        if name in ("scaleddotproductattention", "flashattention") and len(call.inputs) >= 3:
            found.append(Attention(call, call, call, (), tuple(_chain(graph, x)[0] for x in call.inputs[:3])))
        elif name == "softmax" and (written := _written_out(graph, call)) and written.mixing.index in inside:
            found.append(written)
    return found


def _written_out(graph: Graph, softmax: Call) -> Attention | None:
    before, after = [softmax], [softmax]
    while not _is_product(graph, before[-1]) and len(before) < _MOST_STEPS:
        scores = [x for x in before[-1].inputs if x not in graph.tables and x in graph.producer]
        if not scores:
            return None
        before.append(graph.producer[max(scores, key=graph.size)])
    while not _is_product(graph, after[-1]) and len(after) < _MOST_STEPS:
        if not (readers := graph.consumers[after[-1].outputs[0]]):
            return None
        after.append(readers[0])
    product, mixing = before[-1], after[-1]
    if not (_is_product(graph, product) and _is_product(graph, mixing)):
        return None
    values = next((x for x in mixing.inputs if x not in after[-2].outputs), mixing.inputs[1])
    chains, scales = zip(*(_chain(graph, x) for x in (*product.inputs[-2:], values)), strict=True)
    between = tuple(before[-2:0:-1])
    return Attention(
        product, softmax, mixing, between, chains, (*scales[0], *scales[1], *(x for x in between if _scales(graph, x)))
    )


def _is_product(graph: Graph, call: Call) -> bool:
    name = label(call.place.op)
    return name == "baddbmm" or (name in ("matmul", "einsum") and len(graph.data_inputs(call)) == 2)


def _scales(graph: Graph, call: Call) -> bool:
    return label(call.place.op) in ("mul", "div", "scale") and all(graph.size(x) == 1 for x in call.inputs[1:])


def _chain(graph: Graph, value: str) -> tuple[list[str], list[Call]]:
    chain, scales = [value], list[Call]()
    while (call := graph.producer.get(value)) and (graph.rearranges(call) or casts(call) or _scales(graph, call)):
        value = call.inputs[0]
        if _scales(graph, call):
            chain, scales = [], [*scales, call]
        chain.append(value)
    return chain, scales
