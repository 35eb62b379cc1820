"""Pair the two graphs' parameters. This works from structure alone, since weights must pair before any can be synced.

1. List each side's uses of parameters in structural order, with packed matrices split where the other side's are apart.
2. Align the two lists by shape and kind. Equal values and equal names only tip the scales.
3. Where structure pairs the branches of a concatenation against their names, follow the names.
4. Where it pairs two parallel branches against both their values and their names or order, follow the values.
5. Where it pairs a scale with a shift, and that shift's neighbour with the scale, exchange them.
6. Pair what is left with the nearest fitting use that is left on the other side.

A run that raised has only a part of its structure. Then the uses are listed as they ran, and B's end soon after A's.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

import networkx as nx
import numpy as np

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import Layout, natural_layouts, squeezed
from onnxdiff.core.operations import label
from onnxdiff.core.place import is_inside
from onnxdiff.core.report import Both
from onnxdiff.match.alignment import align
from onnxdiff.match.complex_weights import lone_complex, pair_parts
from onnxdiff.match.experts import Experts
from onnxdiff.match.failure import as_far_as
from onnxdiff.match.order import ordered_uses, structural_order
from onnxdiff.match.packing import Packing, find_packing, matrix_sizes
from onnxdiff.match.uses import Use, as_matrix, exact_uses

_MOST_DISPLACEMENT = 48  # uses between a leftover and its partner: a few layers
_MOST_SWAPPED = 8
_PULL = 0.05  # what a pair loses for each place that it lies ahead, where nothing holds the end of A's list


@dataclass(frozen=True, eq=False)
class WeightPair(Both[Use]):
    a: Use
    b: Use
    expert: int | None = None
    """In a mixture. An expert that did not run has the call of one that did."""

    @cached_property
    def layout(self) -> Layout | None:
        """None where the two play one part but do not fit, as kernels of two sizes do not."""
        return _fit(self.a, self.b)


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[WeightPair, ...]
    rank_a: Mapping[int, int]
    """Each call's position in structural order."""
    rank_b: Mapping[int, int]
    anchors: tuple[tuple[Call, Call], ...] = ()
    """Calls that belong together though their weights do not pair, as where B's were folded into A's."""

    @cached_property
    def experts_a(self) -> set[int]:
        return {pair.a.call.index for pair in self.pairs if pair.expert is not None}

    @cached_property
    def experts_b(self) -> set[int]:
        return {pair.b.call.index for pair in self.pairs if pair.expert is not None}


def pair_weights(a: Graph, b: Graph, pinned_modules: Sequence[tuple[str, str]] = ()) -> Pairing:
    exact_a, exact_b = exact_uses(a), exact_uses(b)
    parts = [WeightPair(x, y) for x, y in pair_parts(a, exact_a, b, exact_b)]
    parts += [WeightPair(x, y) for y, x in pair_parts(b, exact_b, a, exact_a)]
    experts_a = Experts(a, _without(exact_a, {*lone_complex(a, b), *(pair.a.piece.parameter for pair in parts)}))
    experts_b = Experts(b, _without(exact_b, {*lone_complex(b, a), *(pair.b.piece.parameter for pair in parts)}))
    experts_a.keep_shared(experts_b)
    experts_b.keep_shared(experts_a)
    found_a, found_b = experts_a.uses(), experts_b.uses()
    sizes_a, sizes_b = matrix_sizes(a, found_a), matrix_sizes(b, found_b)
    if raised := a.capture.failure is not None:
        sizes_b = matrix_sizes(b, as_far_as(found_a, found_b, spare=False))
        found_b = as_far_as(found_a, found_b, spare=True)
    uses_a, rank_a = _listed(a, found_a, find_packing(a, found_a, sizes_a, sizes_b), as_run=raised)
    uses_b, rank_b = _listed(b, found_b, find_packing(b, found_b, sizes_b, sizes_a), as_run=raised)
    pairs: list[WeightPair] = []
    for module_a, module_b in pinned_modules:
        pinned_a = [use for use in uses_a if is_inside(use.call.place.module, module_a)]
        pinned_b = [use for use in uses_b if is_inside(use.call.place.module, module_b)]
        pairs += _pair(a, pinned_a, b, pinned_b, movable=False)
        uses_a = [use for use in uses_a if use not in pinned_a]
        uses_b = [use for use in uses_b if use not in pinned_b]
    pairs += _pair(a, uses_a, b, uses_b, movable=True)
    pairs = [each for pair in pairs for each in _for_each_expert(pair, experts_a, experts_b)]
    return Pairing(tuple(sorted(pairs + parts, key=lambda pair: pair.a.call.index)), rank_a, rank_b)


def _without(uses: Mapping[int, list[Use]], names: set[str]) -> dict[int, list[Use]]:
    kept = {index: [use for use in listed if use.piece.parameter not in names] for index, listed in uses.items()}
    return {index: listed for index, listed in kept.items() if listed}


def _for_each_expert(pair: WeightPair, experts_a: Experts, experts_b: Experts) -> list[WeightPair]:
    a, b = experts_a.bank_of(pair.a), experts_b.bank_of(pair.b)
    if a is None or b is None or len(a.names) != len(b.names):
        return [WeightPair(as_matrix(pair.a, pair.b), as_matrix(pair.b, pair.a))]
    return [WeightPair(a.use_of(n, pair.a.piece), b.use_of(n, pair.b.piece), n) for n in range(len(a.names))]


def fingerprint_of(use: Use, capture: Capture) -> Hashable | None:
    return use.piece.view(capture.tensors).computed(fingerprint)


def fingerprint(array: np.ndarray) -> Hashable | None:
    """Equal for the same values in any order. None for one repeated value, which says nothing of where it is from."""
    bits = array.view(f"u{min(array.itemsize, 8)}")
    if not array.size or (bits.flat[0] == bits.flat[-1] and bits.min() == bits.max()):
        return None
    return array.size, int(bits.sum(dtype=np.uint64))


def _listed(
    graph: Graph, uses: Mapping[int, list[Use]], packing: Packing, *, as_run: bool
) -> tuple[list[Use], dict[int, int]]:
    order = structural_order(graph, uses, packing)
    if as_run:
        order.sort(key=lambda each: (each[0].index, each[1] or ()))
    ranks = {call.index: rank for rank, (call, _) in reversed(list(enumerate(order)))}
    return ordered_uses(order, uses, packing), ranks


def _fit(a: Use, b: Use) -> Layout | None:
    shape_a, shape_b = a.piece.shape, b.piece.shape
    if a.kind == b.kind == "matrix" and len(shape_a) == len(shape_b) and shape_a != shape_b:
        opaque = a.call.fragment is None or b.call.fragment is None
        if not opaque and squeezed(shape_a) != squeezed(shape_b):
            return None
    return next(iter(natural_layouts(shape_a, shape_b)), None)


def _pair(a: Graph, uses_a: list[Use], b: Graph, uses_b: list[Use], *, movable: bool) -> list[WeightPair]:
    prints_a = [fingerprint_of(use, a.capture) for use in uses_a]
    prints_b = [fingerprint_of(use, b.capture) for use in uses_b]
    codes: dict[Hashable, int] = {}
    features_a, features_b = _features(a, uses_a, prints_a, codes, -1), _features(b, uses_b, prints_b, codes, -2)

    def scores(row: int, columns: slice) -> np.ndarray:
        size, kind, values, operation, result, following, module = (features_b[columns] == features_a[row]).T
        hints = operation + result + 0.5 * following + 0.75 * module
        found = np.where(size, 2 + 4 * kind + 3 * values + hints, kind * operation * (0.5 + hints / 4))
        if not a.capture.failure:
            return found
        # B's later layers are all free, so a layer of the wrong size would find one that fits it.
        found = found + 8 * module * kind + 5 * ~size * kind * operation
        return found / (1 + _PULL * np.abs(np.arange(len(uses_b))[columns] - row))

    partner = dict(align(len(uses_a), len(uses_b), scores))
    if a.capture.failure:
        return _by_leaves(partner, uses_a, uses_b)
    if movable:
        # Equal values confirm a pair, whatever it is called.
        confirmed = {row for row, column in partner.items() if prints_a[row] and prints_a[row] == prints_b[column]}
        _follow_names(partner, a, uses_a, b, uses_b, confirmed)
        _follow_values(partner, uses_a, prints_a, uses_b, prints_b)
    _follow_kinds(partner, uses_a, uses_b)
    _pair_leftovers(partner, uses_a, uses_b)
    return [WeightPair(uses_a[row], uses_b[column]) for row, column in sorted(partner.items())]


def _by_leaves(partner: dict[int, int], uses_a: list[Use], uses_b: list[Use]) -> list[WeightPair]:
    """Parallel layers may run in any order. Where the order is all that paired them, a name nearby goes before it."""
    settled = {row for row, column in partner.items() if _same_name(uses_a[row], uses_b[column])}
    expected = 0
    for row, use in enumerate(uses_a):
        expected = partner.get(row, expected)
        if row in settled or _leaf(use).isdigit():
            continue
        holder = {column: each for each, column in partner.items()}
        free = (column for column in range(len(uses_b)) if holder.get(column) not in settled)
        named = [x for x in free if _same_name(use, uses_b[x]) and use.kind == uses_b[x].kind and _fit(use, uses_b[x])]
        if named and abs((column := min(named, key=lambda x: abs(x - expected))) - expected) <= _MOST_SWAPPED:
            partner.pop(holder.get(column, row), None)
            partner[row] = column
            settled.add(row)
    _pair_leftovers(partner, uses_a, uses_b, misfits=False)
    return [WeightPair(uses_a[row], uses_b[column]) for row, column in sorted(partner.items())]


def _features(
    graph: Graph, uses: list[Use], prints: list[Hashable | None], codes: dict[Hashable, int], unknown: int
) -> np.ndarray:
    def describe(use: Use, values: Hashable | None) -> Iterable[Hashable | None]:
        following = next(graph.next_computing(use.call), None)
        place = use.call.place
        yield from (use.piece.size, use.kind, values, label(place.op), graph.size(use.call.outputs[0]))
        yield from (following and label(following.place.op), place.module)

    rows = [
        [unknown if feature is None else codes.setdefault(feature, len(codes)) for feature in describe(use, values)]
        for use, values in zip(uses, prints, strict=True)
    ]
    return np.array(rows, dtype=np.int64).reshape(-1, 7)


def _follow_names(
    partner: dict[int, int], a: Graph, uses_a: list[Use], b: Graph, uses_b: list[Use], confirmed: set[int]
) -> None:
    """Branches that the two sides name alike and join in another order keep their names. The join is the fault."""
    column_of = {name: column for column, name in enumerate(_full_names(uses_b))}
    by_name = {
        row: column_of[name]
        for row, name in enumerate(_full_names(uses_a))
        if name in column_of and partner.get(row) != column_of[name] and _fit(uses_a[row], uses_b[column_of[name]])
    }
    row_of = {column: row for row, column in partner.items()}
    rivals = nx.Graph([(row, row_of.get(column, row)) for row, column in by_name.items()])
    for group in nx.connected_components(rivals):
        if len(group) > 1 and group <= by_name.keys() and confirmed.isdisjoint(group):
            calls_a, calls_b = [uses_a[row].call for row in group], [uses_b[by_name[row]].call for row in group]
            if _meet_in_join(a, calls_a) and _meet_in_join(b, calls_b):
                partner.update({row: by_name[row] for row in group})


def _full_names(uses: list[Use]) -> list[Hashable]:
    """Each use's layer, without a wrapper's name in front of all, and which of that layer's uses it is."""
    paths = [use.piece.parameter.split(".")[:-1] or [use.piece.parameter] for use in uses]
    start = len([*takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))])
    seen, names = Counter[Hashable](), list[Hashable]()
    for use, path in zip(uses, paths, strict=True):
        name = (*path[start:], use.kind)
        seen[name] += 1
        names.append((name, seen[name]))
    return names


def _meet_in_join(graph: Graph, calls: Sequence[Call]) -> bool:
    """Whether the first call that depends on all of these sets their results side by side."""
    starts = {call.index for call in calls}
    behind: dict[str, set[int]] = {}
    for call in graph.capture.calls[min(starts) :]:
        reached = (starts & {call.index}).union(*(behind.get(value, ()) for value in call.inputs))
        if reached == starts:
            return label(call.place.op) in ("concat", "stack", "hstack", "vstack")
        behind.update(dict.fromkeys(call.outputs, reached))
    return False


def _follow_values(
    partner: dict[int, int],
    uses_a: list[Use],
    prints_a: list[Hashable | None],
    uses_b: list[Use],
    prints_b: list[Hashable | None],
) -> None:
    """Two branches joined the other way round look just like two swapped weights. Names, then order, tell which."""
    counts_a, counts_b = Counter(prints_a), Counter(prints_b)
    column_of = {values: column for column, values in enumerate(prints_b) if counts_b[values] == 1}
    by_value = {
        row: column_of[values]
        for row, values in enumerate(prints_a)
        if values is not None and counts_a[values] == 1 and values in column_of
        if uses_a[row].kind == uses_b[column_of[values]].kind and partner.get(row) != column_of[values]
    }
    row_of = {column: row for row, column in partner.items()}
    rivals = nx.Graph([(row, row_of.get(column, row)) for row, column in by_value.items()])
    for group in nx.connected_components(rivals):
        moved = {row: by_value[row] for row in group if row in by_value}
        kept = {row: partner[row] for row in group if row in partner}
        if len(kept) < len(moved) or _plausibility(moved, uses_a, uses_b) > _plausibility(kept, uses_a, uses_b):
            _move(partner, moved, uses_a, uses_b)


def _plausibility(pairs: Mapping[int, int], uses_a: list[Use], uses_b: list[Use]) -> tuple[int, int, bool]:
    matched = [(uses_a[row], uses_b[column]) for row, column in pairs.items()]
    same_name = sum(_leaf(a) == _leaf(b) for a, b in matched if not _leaf(a).isdigit())
    ran = sorted((a.call.index, b.call.index) for a, b in matched)
    same_path = sum(a.piece.parameter == b.piece.parameter and not _leaf(a).isdigit() for a, b in matched)
    return same_name, same_path, len(ran) > 1 and all(x[0] < y[0] and x[1] < y[1] for x, y in pairwise(ran))


def _leaf(use: Use) -> str:
    return use.piece.parameter.rpartition(".")[0].rpartition(".")[2] or use.piece.parameter


def _move(partner: dict[int, int], moved: Mapping[int, int], uses_a: list[Use], uses_b: list[Use]) -> None:
    """A call's other parameters go along, even those whose values say nothing, such as a bias of zeros."""
    moves = dict(moved)
    for row, column in moved.items():
        for step in range(1, min(len(uses_a) - row, len(uses_b) - column)):
            a, b = uses_a[row + step], uses_b[column + step]
            if a.call is not uses_a[row].call or b.call is not uses_b[column].call or a.kind != b.kind:
                break
            moves.setdefault(row + step, column + step)
    taken = set(moves.values())
    for row in [row for row, column in partner.items() if column in taken]:
        del partner[row]
    partner.update(moves)


def _follow_kinds(partner: dict[int, int], uses_a: list[Use], uses_b: list[Use]) -> None:
    """The alignment keeps the order, so it crosses two weights that the sides apply in another order."""
    for first, second in pairwise(sorted(partner)):
        exchanged = {first: partner[second], second: partner[first]}
        fits = (uses_a[x].kind == uses_b[y].kind and _fit(uses_a[x], uses_b[y]) for x, y in exchanged.items())
        if uses_a[first].kind != uses_a[second].kind and all(fits):
            partner.update(exchanged)


def _pair_leftovers(partner: dict[int, int], uses_a: list[Use], uses_b: list[Use], *, misfits: bool = True) -> None:
    """Uses that the two sides list in another order fall out of the alignment, or into a pair that does not fit."""
    fitting = {row: column for row, column in partner.items() if not misfits or _fit(uses_a[row], uses_b[column])}
    free: dict[tuple[str, int], list[int]] = defaultdict(list)
    for column in sorted(set(range(len(uses_b))) - set(fitting.values())):
        free[uses_b[column].kind, uses_b[column].piece.size].append(column)
    found, expected = {}, 0
    for row, use in enumerate(uses_a):
        expected = partner.get(row, expected)
        columns = free[use.kind, use.piece.size]
        near = [c for c in columns if abs(c - expected) <= _MOST_DISPLACEMENT and _fit(use, uses_b[c])]
        if row not in fitting and near:
            found[row] = min(near, key=lambda column: (not _same_name(use, uses_b[column]), column))
            columns.remove(found[row])
    for row in [row for row, column in partner.items() if column in found.values()]:
        del partner[row]
    partner.update(found)


def _same_name(a: Use, b: Use) -> bool:
    return _leaf(a) == _leaf(b)
