"""Which layer of B stands for a layer of A that did not run. Layers are listed from the outside in."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod

from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import sources_of
from onnxdiff.conversion.patterns import layer_of, renaming, unique

Keys = frozenset[str]
Nests = Mapping[Keys, list[str]]
"""For a set of trained weights, the layers that hold just those: one, or several inside each other."""


@dataclass(frozen=True)
class Counterparts:
    a: str
    b: str
    answers_for: str
    """The layer of A that is right if these two agree. Several pairs may answer for one."""


def likely_counterparts(conversion: Conversion) -> list[Counterparts]:
    """For weights without a source: the layer of the same name, or else the only one of its size on both sides.

    A number in a name counts only the members that have weights, so that a Dropout on one side shifts nothing.
    """
    a, b = conversion.a, conversion.b
    own, others = _nests(a, conversion.open), _nests(b, conversion.unused)
    ranked_a, ranked_b = _ranked(a), _ranked(b)
    renames = {("", "")} | {renaming(ranked_a[layer_of(x)], ranked_b[layer_of(y)]) for x, y in _links(conversion)}
    by_name = {ranked_b[layer]: keys for keys, layers in others.items() for layer in layers}
    named: dict[Keys, set[Keys]] = defaultdict(set)
    for keys, layers in own.items():
        for name in (ranked_a[layer] for layer in layers if not named[keys]):  # The outermost name decides.
            readings = (new + name.removeprefix(old) for old, new in renames if name.startswith(old))
            named[keys] = {by_name[each] for each in readings if each in by_name}
    pairs = unique([(keys, found) for keys in named for found in named[keys]])
    free_a = _by_size(a, own.keys() - {keys for keys, _ in pairs})
    free_b = _by_size(b, others.keys() - {keys for _, keys in pairs})
    pairs += [(free_a[x][0], free_b[x][0]) for x in free_a if len(free_a[x]) == len(free_b[x]) == 1]
    partners = dict(pairs)
    return [each for keys in own if keys in partners for each in _aligned(own[keys], others[partners[keys]])]


def claimed_counterparts(conversion: Conversion, keys: Iterable[str]) -> list[Counterparts]:
    """For weights with a source: the layers that hold none but these, and B's layers that hold just their sources."""
    others, found = _nests(conversion.b, conversion.b), []
    for held, layers in _nests(conversion.a, keys).items():
        sources = {source for key in held for source in sources_of(conversion.formulas[key])}
        if partners := others.get(frozenset(x for x in sources if conversion.b[x].trained)):
            found += _aligned(layers, partners)
    return found


def out_of_order(conversion: Conversion, keys: Iterable[str]) -> set[str]:
    """Those of these keys that are paired across two lists whose order does not agree.

    Any two members of one shape pass a check alone, so their order is all that says which is which.
    """
    members: dict[tuple[str, str], dict[tuple[int, int], set[str]]] = defaultdict(lambda: defaultdict(set))
    for key, source in _links(conversion):
        for (own_list, own), (other_list, other) in product(_positions(key), _positions(source)):
            members[own_list, other_list][own, other].add(key)
    doubted, found = set(keys), set[str]()
    for pairs in members.values():
        order = [other for _, other in sorted(pairs)]
        if order != sorted(order):
            found.update(*(held for held in pairs.values() if held <= doubted))
    return found


def _links(conversion: Conversion) -> Iterator[tuple[str, str]]:
    for key, formula in conversion.formulas.items():
        for source in sources_of(formula):
            if key in conversion.a and source in conversion.b:
                yield key, source


def _nests(entries: Entries, keys: Iterable[str]) -> Nests:
    """Of the layers whose trained weights are all among these keys."""
    held: dict[str, set[str]] = defaultdict(set)
    for key in (key for key in entries if entries[key].trained):
        for layer in _path_to(key)[:-1]:
            held[layer].add(key)
    wanted, nests = set(keys), defaultdict(list)
    for layer, own in held.items():
        if own <= wanted:
            nests[frozenset(own)].append(layer)
    return nests


def _aligned(own: list[str], others: list[str]) -> list[Counterparts]:
    """The outermost two, and those that are equally far from the weights.

    One side may wrap its layer together with an activation that the other side calls itself.
    """
    depth = min(len(own), len(others))
    level = map(Counterparts, own[-depth:], others[-depth:], [own[0], *own[-depth:][1:]])
    return list(dict.fromkeys([Counterparts(own[0], others[0], own[0]), *level]))


def _by_size(entries: Entries, nests: Iterable[Keys]) -> dict[int, list[Keys]]:
    sizes = defaultdict(list)
    for keys in nests:
        sizes[sum(prod(entries[key].shape) for key in keys)].append(keys)
    return sizes


def _ranked(entries: Entries) -> dict[str, str]:
    """Each layer's name, with its numbers counted among the members that have weights."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for parent, number in (position for key in entries if entries[key].trained for position in _positions(key)):
        numbers[parent].add(number)
    names = {"": ""}
    for layer in (layer for key in entries for layer in _path_to(key)[:-1] if layer not in names):
        parent, _, name = layer.rpartition(".")
        if name.isdecimal():
            name = str(sum(number < int(name) for number in numbers[parent]))
        names[layer] = f"{names[parent]}.{name}".removeprefix(".")
    return names


def _positions(key: str) -> list[tuple[str, int]]:
    """The lists that it lies in, each with its number there."""
    steps = (layer.rpartition(".") for layer in _path_to(key))
    return [(parent, int(name)) for parent, _, name in steps if name.isdecimal()]


def _path_to(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]
