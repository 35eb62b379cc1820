"""Find the random masks that a model draws itself, as stochastic depth does, and where each has been applied."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import label

UNIFORM = frozenset({"rand", "randlike", "uniform"})
_THRESHOLDS = frozenset({"floor", "ceil", "round", "bernoulli"})


@dataclass(frozen=True)
class RandomMask:
    making: tuple[Call, ...]
    """From the draw to the mask, before any data comes in."""
    applying: tuple[Call, ...]
    """The call that takes the data too, and the scaling right after it."""

    @property
    def calls(self) -> tuple[Call, ...]:
        return (*self.making, *self.applying)


def random_masks(graph: Graph, calls: Iterable[Call]) -> Iterator[RandomMask]:
    def only_reader(call: Call) -> Call | None:
        readers = graph.consumers[call.outputs[0]]
        return readers[0] if len(readers) == 1 and call.outputs[0] not in graph.outputs else None

    def takes_no_data(call: Call, before: Call) -> bool:
        return graph.tables.issuperset(set(call.inputs) - {before.outputs[0]})

    for draw in calls:
        if not draw.random or label(draw.place.op) not in {*UNIFORM, "bernoulli"}:
            continue
        making = [draw]
        while (reader := only_reader(making[-1])) and takes_no_data(reader, making[-1]):
            making.append(reader)
        dtypes = {graph.capture.values[call.outputs[0]].dtype for call in making}
        if reader and ("bool" in dtypes or any(label(call.place.op) in _THRESHOLDS for call in making)):
            applying = [reader]
            while (reader := only_reader(applying[-1])) and takes_no_data(reader, applying[-1]):
                if label(reader.place.op) not in ("mul", "div", "scale"):
                    break
                applying.append(reader)
            yield RandomMask(tuple(making), tuple(applying))


def masks_spelt_apart(a: Graph, b: Graph) -> list[tuple[RandomMask, RandomMask]]:
    """Pairs of masks in order. Those of one spelling are left out, since their calls pair one by one."""
    found = [list(random_masks(graph, graph.calls)) for graph in (a, b)]
    pairs = zip(*found, strict=True) if len(found[0]) == len(found[1]) else ()
    return [(x, y) for x, y in pairs if _spelling(x) != _spelling(y)]


def _spelling(mask: RandomMask) -> list[str]:
    return [label(call.place.op) for call in mask.calls]
