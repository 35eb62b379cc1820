"""Pair the weights that did not run, by the pattern of those that did. Where two readings fit, nothing is paired."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import TypeVar

import numpy as np

from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import ANY_NUMBER, NUMBER, Formula, entry, evaluated, reshaped, sources_of
from onnxdiff.core.layout import Shape, squeezed
from onnxdiff.storage.limits import Refused

T = TypeVar("T")
Formulas = Mapping[str, Formula]
_MOST_READINGS = 256
_LEAVES = {"running_mean": "mean", "running_var": "variance"}


def by_siblings(known: Formulas, wanted: Mapping[str, Shape], b: Entries) -> dict[str, Formula]:
    """`experts.3` is made as `experts.0` was, with the other number in B's keys."""
    groups: dict[str, dict[str, dict[str, Formula]]] = defaultdict(lambda: defaultdict(dict))
    for key, formula in known.items():
        groups[NUMBER.sub(ANY_NUMBER, key)][NUMBER.sub(ANY_NUMBER, formula)][key] = formula
    empty = {key: np.broadcast_to(0.0, each.shape) for key, each in b.items()}
    taken, found = set(known.values()), {}

    def fits(formula: Formula, shape: Shape) -> bool:
        try:
            return formula not in taken and evaluated(formula, empty).shape == shape
        except (KeyError, Refused):
            return False

    for key, shape in wanted.items():
        readings = [x for group in groups[NUMBER.sub(ANY_NUMBER, key)].values() for x in _renumbered(key, group)]
        readings = [(count, formula) for count, formula in readings if fits(formula, shape)]
        if len(best := {formula for count, formula in readings if count == max(readings)[0]}) == 1:
            found[key] = best.pop()
    return found


def by_names(known: Formulas, wanted: Sequence[str], a: Entries, b: Entries, *, alike: bool) -> dict[str, Formula]:
    """Layer by layer: the one of the same name, or else the only one of its kind and shapes on both sides.

    `alike` says that both models are of one framework.
    """
    used = {key for formula in known.values() for key in sources_of(formula)}
    own, others = _by_layer(wanted), _by_layer([key for key in b if key not in used])
    plain = {key: sources[0] for key, x in known.items() if key in a and len(sources := sources_of(x)) == 1}
    plain = {key: source for key, source in plain.items() if source in b}
    renames = {renaming(layer_of(key), layer_of(source)) for key, source in plain.items()}
    kinds = {(a[key].layer, b[source].layer) for key, source in plain.items()}
    endings: dict[Hashable, set[str]] = defaultdict(set)
    for key, source in plain.items():
        if len(a[key].shape) == 2:
            endings[a[key].layer, b[source].layer, leaf_of(key)].add(known[key].removeprefix(entry(source)))

    def formula(key: str, source: str | None) -> Formula | None:
        if source is None:
            return None
        shape, other, kind = a[key].shape, b[source].shape, (a[key].layer, b[source].layer)
        if len(shape) == len(other) == 2 and min(shape) > 1:
            same = kind[0] == kind[1] and (alike or kind[0] == "embedding")
            if (seen := endings[(*kind, leaf_of(key))] or ({""} if same else set())) in ({""}, {".T"}):
                return entry(source) + min(seen) if shape == other[:: -1 if ".T" in seen else 1] else None
            if shape[0] == shape[1]:  # Only a precedent tells which way round.
                return None
        if squeezed(shape) == squeezed(other) and (shape == other or len(squeezed(shape)) < 2):
            return reshaped(entry(source), other, shape)
        return f"{entry(source)}.T" if len(shape) == 2 and shape == other[::-1] else None

    fitting: dict[tuple[str, str], dict[str, Formula]] = {}
    for (layer, keys), (other, free) in product(own.items(), others.items()):
        made = {key: found for leaf, key in keys.items() if (found := formula(key, free.get(leaf)))}
        if made and all(key in made or a[key].buffer for key in keys.values()):
            fitting[layer, other] = made
    named = [
        (x, y) for x, y in fitting if any(x.startswith(p) and y == q + x[len(p) :] for p, q in {("", ""), *renames})
    ]
    paired = unique(named)
    rest = [(x, y) for x, y in fitting if all(x != p and y != q for p, q in paired)]

    def same_kind(made: Formulas) -> bool:
        key, source = next((key, sources_of(each)[0]) for key, each in made.items())
        return not a[key].buffer and (a[key].layer == b[source].layer or (a[key].layer, b[source].layer) in kinds)

    paired += unique([pair for pair in rest if same_kind(fitting[pair])])
    return {key: each for pair in paired for key, each in fitting[pair].items()}


def _renumbered(key: str, siblings: Formulas) -> Iterator[tuple[int, Formula]]:
    """Each way to carry the key's numbers into its siblings' formula, in order, with how many it carries."""
    formula, wanted = next(iter(siblings.values())), [*map(int, NUMBER.findall(key))]
    own, theirs = (
        [*zip(*([*map(int, NUMBER.findall(x))] for x in each), strict=True)] for each in (siblings, siblings.values())
    )
    # The same number in each of several sources is one slot.
    depths = [
        len(NUMBER.findall(formula, formula.rfind("«", 0, x.start()), x.start())) for x in NUMBER.finditer(formula)
    ]
    slots = [*zip(depths, theirs, strict=True)]
    distinct = sorted(set(slots))

    def in_step(first: Sequence[int], second: Sequence[int]) -> bool:
        offsets = {y - x for x, y in zip(first, second, strict=True)}
        return offsets == {0} or (len(offsets) == 1 and len(set(first)) > 1)

    options = [[*(at for at, x in enumerate(own) if in_step(x, column)), None] for _, column in distinct]
    for reading in islice(product(*options), _MOST_READINGS):
        carried = [at for at in reading if at is not None]
        if carried == sorted(set(carried)) and all(at in carried or set(x) == {wanted[at]} for at, x in enumerate(own)):
            shifts = {
                slot: 0 if at is None else wanted[at] - own[at][0] for slot, at in zip(distinct, reading, strict=True)
            }
            numbers = [str(slot[1][0] + shifts[slot]) for slot in slots]
            yield len(carried), "".join(x + y for x, y in zip(NUMBER.split(formula), [*numbers, ""], strict=True))


def unique(pairs: Sequence[tuple[T, T]]) -> list[tuple[T, T]]:
    """The pairs that share neither member with another."""
    own, others = Counter(x for x, _ in pairs), Counter(y for _, y in pairs)
    return [(x, y) for x, y in pairs if own[x] == others[y] == 1]


def renaming(a: str, b: str) -> tuple[str, str]:
    """What is left of two layers' names without their common ending, as `llama.` and `model.`."""
    own, other = a.split("."), b.split(".")
    while own and other and own[-1] == other[-1]:
        own.pop(), other.pop()
    return ".".join([*own, ""]), ".".join([*other, ""])


def _by_layer(keys: Sequence[str]) -> dict[str, dict[str, str]]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        layers[layer_of(key)][leaf_of(key)] = key
    return layers


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def leaf_of(key: str) -> str:
    name = key.rpartition(".")[2].strip("_")
    return _LEAVES.get(name, name)
