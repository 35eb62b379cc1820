"""Spell paired weights as formulas of slices, reshapes, transposes and concatenations.

For anything but a whole tensor, B's elements are numbered and carried over, and the formula is read off the numbers.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod

import numpy as np

from onnxdiff.conversion.applying import Shapes
from onnxdiff.conversion.formulas import Formula, entry, reshaped, transposed
from onnxdiff.core.layout import Shape
from onnxdiff.match.weights import WeightPair

_MOST_PARTS = 1024
SOURCE_BITS = 40  # a number holds the source above these bits, and the position in them


def formulas_of(pairs: Iterable[WeightPair], a: Shapes, b: Shapes) -> dict[str, Formula]:
    """By A's key. One that is only partly paired has none."""
    by_key: dict[str, list[WeightPair]] = defaultdict(list)
    for pair in pairs:
        if pair.layout:
            by_key[pair.a.piece.parameter].append(pair)
    return {key: formula for key, own in by_key.items() if (formula := _formula(own, a[key], b))}


def _formula(pairs: Sequence[WeightPair], shape: Shape, b: Shapes) -> Formula | None:
    first = pairs[0]
    if first.a.piece.is_whole and first.b.piece.is_whole and first.layout and first.layout.keeps_order:
        source, flips = first.b.piece.parameter, (first.a.piece.transposed, first.b.piece.transposed)
        if first.a.piece.shape == first.b.piece.shape:
            return entry(source) + ".T" * (flips[0] != flips[1])
        formula = reshaped(entry(source) + ".T" * flips[1], first.b.piece.shape, first.a.piece.shape)
        return formula + ".T" * flips[0]
    sources = list(dict.fromkeys(pair.b.piece.parameter for pair in pairs))
    # A complex tensor is numbered with its two parts along a further axis.
    split = {pair.b.piece.parameter for pair in pairs if pair.b.piece.in_parts}
    numbers = np.full((*shape, 2) if first.a.piece.in_parts else shape, -1, np.int64)
    for pair in reversed(pairs):  # Where A ties what B keeps apart, the first use decides.
        piece, source = pair.b.piece, pair.b.piece.parameter
        own = piece.read({source: np.arange(piece.size).reshape(b[source])}) if piece.index is None else piece.index
        assert pair.layout
        pair.a.piece.write(numbers, pair.layout.to_a(own.astype(np.int64) + (sources.index(source) << SOURCE_BITS)))
    shapes = [(source, (*b[source], 2) if source in split else b[source]) for source in sources]
    if numbers.min(initial=0) < 0 or not (found := spelled(numbers, shapes)):
        return None
    for source in split:
        found = found.replace(entry(source), f"as_real({entry(source)})")
    return f"as_complex({found})" if first.a.piece.in_parts else found


def spelled(numbers: np.ndarray, sources: Sequence[tuple[str, Shape]]) -> Formula | None:
    """The formula that puts the sources' numbered elements in this order, if one is found."""
    owners = numbers >> SOURCE_BITS
    if owners.min() == owners.max():
        positions = numbers - (int(owners.min()) << SOURCE_BITS)
        if formula := _strided(positions, *sources[owners.min()]):
            return formula
    for axis in range(numbers.ndim):
        lines = [_line(each, axis) for each in (owners, numbers)]
        if not (cuts := _cuts(*lines, mixed=owners.min() < owners.max())):
            continue
        period = next((cut for cut in cuts if np.array_equal(np.resize(lines[0][:cut], len(lines[0])), lines[0])), 0)
        if period and len(lines[0]) % period == 0 and len(set(lines[0][:period])) > 1:  # as heads of q, k and v are
            grouped = (*numbers.shape[:axis], len(lines[0]) // period, period, *numbers.shape[axis + 1 :])
            inner = spelled(numbers.reshape(grouped), sources)
            return inner and reshaped(inner, grouped, numbers.shape)
        stacks = axis == 0 and len(cuts) + 1 == len(numbers) and numbers.ndim > 1
        parts = [spelled(part, sources) for part in (numbers if stacks else np.split(numbers, cuts, axis))]
        if len(parts) > _MOST_PARTS or not all(parts):
            return None
        listed = ", ".join(filter(None, parts))
        return f"stack([{listed}])" if stacks else f"concat([{listed}], {axis})"
    return None


def _cuts(owners: np.ndarray, numbers: np.ndarray, *, mixed: bool) -> list[int]:
    """Where the source changes along a line, or else where its even steps break."""
    if mixed:
        return (np.flatnonzero(np.diff(owners)) + 1).tolist()
    steps = np.diff(numbers)
    return (np.flatnonzero((steps != steps[:1]) | (steps <= 0)) + 1).tolist()


def _strided(positions: np.ndarray, key: str, shape: Shape) -> Formula | None:
    """`source.reshape(via)[box].transpose(axes).reshape(shape)`, without the steps that change nothing."""
    if (runs := _runs(positions)) is None:
        return None
    start, size = int(positions.flat[0]), prod(shape)
    natural = {prod(shape[axis:]) for axis in range(len(shape) + 1)}
    spanned = {step for step in natural if any(stride < step < stride * count for count, stride in runs)}
    strides = sorted(natural - spanned | {stride for _, stride in runs}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    via = [outer // inner for outer, inner in pairwise(strides)]
    counts, corner = {stride: count for count, stride in runs}, np.unravel_index(start, via or [size])
    box = []
    for at, length, stride in zip(corner, via, strides[1:], strict=False):
        if at + counts.get(stride, 1) > length:
            return None
        box.append(
            str(at) if stride not in counts else ":" if counts[stride] == length else f"{at}:{at + counts[stride]}"
        )
    while box and box[-1] == ":":
        box.pop()
    kept = [stride for stride in strides if stride in counts]
    formula = reshaped(entry(key), shape, via) + (f"[{', '.join(box)}]" if box else "")
    formula = transposed(formula, [kept.index(stride) for _, stride in runs])
    return reshaped(formula, [count for count, _ in runs], positions.shape)


def _runs(positions: np.ndarray) -> list[tuple[int, int]] | None:
    """The counts and strides that give these positions, slowest first. An axis may need several."""
    runs: list[tuple[int, int]] = []
    for axis in reversed(range(positions.ndim)):
        line = _line(positions, axis)
        while len(line) > 1:
            steps = np.diff(line)
            count = int(np.argmax(np.append(steps != steps[0], True))) + 1
            if steps[0] <= 0 or len(line) % count:
                return None
            runs.insert(0, (count, int(steps[0])))
            line = line[::count]
    expected = np.array(positions.flat[0])
    for count, stride in runs:
        expected = expected[..., None] + np.arange(count) * stride
    distinct = len({stride for _, stride in runs}) == len(runs)
    return runs if distinct and np.array_equal(expected.ravel(), positions.ravel()) else None


def _line(array: np.ndarray, axis: int) -> np.ndarray:
    return array[tuple(slice(None) if each == axis else 0 for each in range(array.ndim))]
