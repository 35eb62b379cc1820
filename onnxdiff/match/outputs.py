"""Pair the two models' outputs: by key where they share it, and the rest by what they are."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import casts, moves
from onnxdiff.core.layout import squeezed

_CACHE = re.compile("cache|past_key", re.IGNORECASE)


@dataclass(frozen=True)
class OutputPair:
    path: str
    a: str | None
    b: str | None
    any_layout: bool = False
    """It is part of a cache, which only the model itself reads, in its own order of axes."""


def is_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def pair_outputs(a: Capture, b: Capture) -> list[OutputPair]:
    # Index paths such as `0` and `1.0` are positions, and say nothing once the two results are nested differently.
    shared = {path for path in a.outputs if path in b.outputs and not path.replace(".", "").isdigit()}
    if a.outputs.keys() <= b.outputs.keys() or b.outputs.keys() <= a.outputs.keys():
        shared = a.outputs.keys() & b.outputs.keys()
    partners = {path: path for path in shared} | _by_form(*(_forms(each, shared) for each in (a, b)))
    pairs = [
        OutputPair(path, value, b.outputs[partners[path]], is_cache(path + partners[path]))
        if path in partners
        else OutputPair(path, value, None)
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
        _Form(path, (is_float(x.dtype), tuple(sorted(squeezed(x.shape)))), depths.get(name, 0))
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
    # What is left has other sizes. Unless as many are left on each side, a cache is no counterpart for the rest.
    alike = len(a) == len(b)
    pair_within(lambda form: alike or is_cache(form.path))
    return partners
