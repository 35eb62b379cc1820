"""Pair the two models' outputs: by key where they share it, and the rest by what they are."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph, casts, made_of, moves
from onnxdiff.core.layout import squeezed
from onnxdiff.core.report import Both
from onnxdiff.match.attention import find_attentions


@dataclass(frozen=True)
class OutputPair(Both[str | None]):
    path: str
    a: str | None
    b: str | None


def cached_values(graph: Graph) -> set[str]:
    """The keys and values of attention, and what is cut or joined from them.

    As an output, such a tensor is a cache: only the model itself reads it, in its own order of axes.
    """
    found: set[str] = set()
    for attention in find_attentions(graph, graph.calls):
        ends = [(None, chain[0]) for chain in attention.operands[1:] if chain]
        calls, _ = graph.between(ends, lambda edge: not _passes_on(graph.producer.get(edge[1])))
        found.update(value for chain in attention.operands[1:] for value in chain)
        found.update(value for call in calls for value in call.inputs)
    return made_of(graph.calls, found, lambda call: bool(call.inputs) and _passes_on(call))


def _passes_on(call: Call | None) -> bool:
    return call is not None and (moves(call) or casts(call))


def pair_outputs(a: Capture, b: Capture) -> list[OutputPair]:
    # Index paths such as `0` and `1.0` are positions, and say nothing once the two results are nested differently.
    shared = {path for path in a.outputs if path in b.outputs and not path.replace(".", "").isdigit()}
    if a.outputs.keys() <= b.outputs.keys() or b.outputs.keys() <= a.outputs.keys():
        shared = a.outputs.keys() & b.outputs.keys()
    partners = {path: path for path in shared} | _by_form(*(_forms(each, shared) for each in (a, b)))
    pairs = [
        OutputPair(path, value, b.outputs[partners[path]]) if path in partners else OutputPair(path, value, None)
        for path, value in a.outputs.items()
    ]
    pairs += [OutputPair(path, None, value) for path, value in b.outputs.items() if path not in partners.values()]
    # An older capture left the objects in its result closed, and has a remark on each.
    closed = any(
        each.literals is None and any(x.message.startswith("Output ") for x in each.remarks) for each in (a, b)
    )
    return [pair for pair in pairs if (pair.a and pair.b) or not closed]


@dataclass(frozen=True)
class _Form:
    """What an output is, as far as that shows before the weights are synced."""

    path: str
    sizes: tuple[bool, tuple[int, ...]]
    depth: int
    """The most calls with a matrix on a path to it."""
    in_object: bool


def _forms(capture: Capture, shared: set[str]) -> list[_Form]:
    matrices = {name for name, x in capture.values.items() if x.kind == "parameter" and len(squeezed(x.shape)) > 1}
    matrices = {name for name in matrices if name not in capture.unsaved}
    depths: dict[str, int] = {}
    for call in capture.calls if capture.outputs.keys() - shared else ():
        if call.inputs and matrices.issuperset(call.inputs) and (moves(call) or casts(call)):
            matrices.update(call.outputs)
            continue
        depth = max((depths.get(x, 0) for x in call.inputs), default=0) + (not matrices.isdisjoint(call.inputs))
        depths |= dict.fromkeys(call.outputs, depth)
    return [
        _Form(
            path,
            (is_float(x.dtype), tuple(sorted(squeezed(x.shape)))),
            depths.get(name, 0),
            bool(capture.object_around(path)),
        )
        for path, name in capture.outputs.items()
        if path not in shared and (x := capture.values[name])
    ]


def _by_form(a: list[_Form], b: list[_Form]) -> dict[str, str]:
    partners: dict[str, str] = {}

    def pair_within(group: Callable[[_Form], Hashable], *, by_depth: bool = False) -> None:
        groups: dict[Hashable, tuple[list[_Form], list[_Form]]] = defaultdict(lambda: ([], []))
        for side, (forms, taken) in enumerate([(a, set(partners)), (b, set(partners.values()))]):
            for form in sorted(forms, key=lambda each: each.depth * by_depth):
                if form.path not in taken:
                    groups[group(form)][side].append(form)
        for own, other in groups.values():
            if len(own) == len(other) or not by_depth:
                partners.update((x.path, y.path) for x, y in zip(own, other, strict=False))

    pair_within(lambda form: form.sizes, by_depth=True)
    pair_within(lambda form: (form.sizes, form.depth))
    pair_within(lambda form: form.sizes)
    # What is left has other sizes. Unless as many are left on each side, an object's tensors pair only with such.
    alike = len(a) == len(b)
    pair_within(lambda form: alike or form.in_object)
    return partners
