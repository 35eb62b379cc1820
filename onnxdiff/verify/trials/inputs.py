"""Vary a model's inputs, and keep them valid: what ties their axes and their values together stays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float, real
from onnxdiff.core.draws import is_mask, redrawn
from onnxdiff.core.inputs import Inputs
from onnxdiff.verify.trials.roles import Limit, Role

T = TypeVar("T")
Shapes = tuple[tuple[int, ...], ...]

_SMALL_BATCH = 3
_ROOM = 1 << 17  # elements, up to which an input may grow to any length
_LONG = 37
_MOST_SHAPES = 48
_FEW_NUMBERS = 16
_LEAST_SAMPLES = 256
_HIDING = -1e4
_FAINTEST = -32  # as a power of two


def shapes_of(inputs: Inputs) -> Shapes:
    return tuple(array.shape for array in inputs.arrays())


def batch_size(shapes: Shapes) -> int | None:
    return next((shape[0] for shape in shapes if shape), None)


def with_batch(shapes: Shapes, size: int | None = None) -> Shapes:
    """Without a size, with a small one that is not the given one."""
    old = batch_size(shapes)
    new = size or _SMALL_BATCH - (old == _SMALL_BATCH)
    return tuple((new, *shape[1:]) if shape and shape[0] == old else shape for shape in shapes)


def other_sizes(inputs: Inputs, shapes: Shapes, limits: Sequence[Limit]) -> list[Shapes]:
    """Guesses at other sizes that a model takes, the most telling first."""
    arrays = inputs.arrays()
    long = max(_LONG, *(limit.value + 5 for limit in limits), 0) | 1

    def longer(size: int) -> int:
        return max(2 * size + 1, long)

    def in_frames(count: int, size: int) -> int:
        return size * longer(count) // count

    # Sound is cut into frames. A window that is not reached yet counts those, and so does a mask beside the sound.
    sounds = [array for array in arrays if is_float(array.dtype) and not is_mask(array)]
    windows = {x.length for x in limits if sounds and x.length and 1 < x.length <= x.value + 1}
    masks = {x.shape[1] for x in arrays if sounds and x.ndim == 2 and x.shape[1] > 1 and is_mask(x)}
    growths: list[Callable[[int], int]] = [
        *(partial(in_frames, count) for count in sorted(windows, reverse=True)[:2]),
        longer,
        *(partial(in_frames, count) for count in sorted(masks)[:1]),
        # Where an axis is cut into frames or patches, the smallest step that fits gives an odd number of them.
        *(partial(_grown, 8, step) for step in (2, 4, 8, 16, 32, 64)),
        *(partial(_grown, times, step) for times, step in ((8, 0), (1, 1), (1, 32), (2, 0))),
    ]
    if all(is_float(array.dtype) for array in arrays):  # Lengths and indices would point past a shorter axis.
        growths.append(lambda size: size - 1)
    found = []
    for growth, chosen in product(growths, _choices_of_axes(arrays, shapes)):
        grown = tuple(
            tuple(growth(size) if axis in axes and size > 1 else size for axis, size in enumerate(shape))
            for shape, axes in zip(shapes, chosen, strict=True)
        )
        found += [_not_square(arrays, shapes, grown), grown]
    room = max(_ROOM, 3 * _elements(shapes))
    return [x for x in dict.fromkeys(found) if x != shapes and _elements(x) <= room][:_MOST_SHAPES]


def other_lengths(shapes: Shapes, declared: Mapping[str, Sequence[tuple[int, int]]], name: str) -> list[Shapes]:
    """For one axis that a file declares dynamic: it grows alone, and then with the others that are as long."""
    position, axis = declared[name][0]
    size = shapes[position][axis]
    alike = [(n, each) for places in declared.values() for n, each in places if shapes[n][each] == size]
    found = [
        tuple(tuple(length if (n, each) in places else old for each, old in enumerate(x)) for n, x in enumerate(shapes))
        for places in (declared[name], alike)
        for length in (2 * size + 1, size + 1, 2 * size, size - 1)
        if size and length
    ]
    return list(dict.fromkeys(found))


def _grown(times: int, step: int, size: int) -> int:
    return times * size + step


def _elements(shapes: Shapes) -> int:
    return sum(int(np.prod(shape)) for shape in shapes)


def _choices_of_axes(arrays: Sequence[np.ndarray], shapes: Shapes) -> Iterator[list[Sequence[int]]]:
    """For each array the axes that grow: those of the usual layouts, and then all that have one size."""
    for channels_last in (True, False):
        yield [
            range(1, x.ndim)
            if not is_float(x.dtype) or is_mask(x) or x.ndim == 2
            else range(1, x.ndim - 1)
            if channels_last
            else range(2, x.ndim)
            for x in arrays
        ]
    for size in sorted({size for shape in shapes for size in shape[1:]}, reverse=True):
        yield [[axis for axis in range(1, len(shape)) if shape[axis] == size] for shape in shapes]


def _not_square(arrays: Sequence[np.ndarray], before: Shapes, after: Shapes) -> Shapes:
    """An image whose height and width are equal hides that they were swapped."""

    def widened(array: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...]:
        grown = [axis for axis in range(len(new)) if new[axis] != old[axis]]
        if not is_float(array.dtype) or len(new) < 4 or len(grown) < 2 or new[grown[-1]] != new[grown[-2]]:
            return new
        return (*new[: grown[-1]], old[grown[-1]], *new[grown[-1] + 1 :])

    return tuple(map(widened, arrays, before, after))


def resized(inputs: Inputs, shapes: Shapes) -> Inputs:
    """Stretched, so that a mask's padding stays at its end, and inputs that belong together stay so."""

    def stretched(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if array.shape == shape or not array.size:
            return array if array.size or all(shape) else np.zeros(shape, array.dtype)
        places = [
            np.rint(np.linspace(0, old - 1, new)).astype(int) for old, new in zip(array.shape, shape, strict=True)
        ]
        result = array[np.ix_(*places)]
        if array.ndim > 1 and array.shape[-1] == array.shape[-2] > 1 and is_mask(array):
            # Stretching would blur the diagonal of a causal mask.
            low, high = array[..., -1:, :1], array[..., :1, -1:]
            if (np.where(np.tri(array.shape[-1]) > 0, low, high) == array).all():
                result = np.where(np.tri(shape[-2], shape[-1]) > 0, result[..., -1:, :1], result[..., :1, -1:])
        return np.ascontiguousarray(result)

    return _each(inputs, shapes, stretched)


def with_other_values(inputs: Inputs, roles: Sequence[Role], seed: int) -> Inputs:
    random = np.random.default_rng(seed)

    def other(array: np.ndarray, role: Role) -> np.ndarray:
        if role.is_state:
            return (0.5 * random.standard_normal(array.shape)).astype(array.dtype)
        if role.rows and array.size > 1 and not array.any() and not role.special:  # as the types of tokens are
            return random.integers(role.rows, size=array.shape).astype(array.dtype)
        if role.rows and array.size and not is_mask(array):
            ordinary = np.setdiff1d(np.arange(role.rows), [*{*role.unused, *role.special}], assume_unique=True)
            kept = np.isin(array, [*role.unused, *role.special]) | (not ordinary.size)
            return np.where(kept, array, random.choice(np.append(ordinary, array.max()), array.shape)).astype(
                array.dtype
            )
        if _are_lengths(array, role, inputs):  # Odd ones become even. The longest stays, and so does the order.
            return np.where((array > 1) & (array < array.max()), array - 1, array)
        if not _is_data(array) or role.is_label or role.rows:
            return array
        symmetric = array.ndim > 1 and array.shape[-1] == array.shape[-2] and (array == array.swapaxes(-1, -2)).all()
        if symmetric:
            return array
        if _is_normalised(array):
            drawn = random.permutation(array.reshape(-1, array.shape[-1])).reshape(array.shape)
        elif array.min() < 0:
            drawn = real(redrawn(array, random)) + 0.6 * real(array).std() * random.standard_normal(array.shape)
            drawn = np.clip(drawn, real(array).min(), real(array).max())
        else:  # Boxes and probabilities stay what they are if whole rows are mixed.
            rows = real(array).reshape(-1, array.shape[-1]) if array.ndim > 1 else real(array)[:, None]
            share = random.uniform(0, 1, (len(rows), 1))
            drawn = (share * rows + (1 - share) * random.permutation(rows)).reshape(array.shape)
        drawn = np.rint(drawn) if _is_whole(array) else drawn
        return np.where(array == 0, 0, drawn).astype(array.dtype)  # Zeros may be padding.

    return _each(inputs, roles, other)


def scaled(inputs: Inputs, roles: Sequence[Role], factor: float, *, unevenly: bool = False) -> Inputs:
    """With `unevenly`, the rows also fade, each smaller than the one before."""

    def scale(array: np.ndarray, role: Role) -> np.ndarray:
        scales = _is_data(array) and is_float(array.dtype) and not (role.is_label or _is_normalised(array))
        if not scales:
            return array
        rows = real(array).reshape(-1, array.shape[-1])
        fading = np.exp2(np.linspace(0, _FAINTEST * unevenly, len(rows)))[:, None]
        return (rows * fading * factor).reshape(array.shape).astype(array.dtype)

    return _each(inputs, roles, scale)


def padded(inputs: Inputs, roles: Sequence[Role]) -> Inputs:
    """The last sample ends early: in each mask that has no padding, in each list of lengths, in ids and in sound."""

    def pad(array: np.ndarray, role: Role) -> np.ndarray:
        if array.size < 2 and (not array.size or not array.ndim or is_float(array.dtype)):
            return array
        result, last = array.copy(), (-1,) * (array.ndim - 1) if array.ndim < 3 else (-1, ...)
        count = max(1, array.shape[-1] // 3)
        tail = (*last, slice(count) if role.grows else slice(array.shape[-1] - count, None))
        if role.special and not is_mask(array) and array.shape[-1] > 1:
            result[tail] = np.resize(role.special, result[tail].shape[-1])
        elif role.is_added_mask and array.shape[-1] > 1:
            result[tail] = _HIDING
        elif _is_sound(array) and not role.is_label:
            result[tail] = 0
        elif role.rows or role.is_label or not is_constant(array):
            return array
        elif array.ndim > 1 and array.shape[-1] > 1 and (array.flat[0] == 1 or array.dtype == bool):
            result[tail] = not array.flat[0]
        elif _are_lengths(array, role, inputs):
            result[-1] -= max(1, array[0] // 3)
        return result

    return _each(inputs, roles, pad)


def _are_lengths(array: np.ndarray, role: Role, inputs: Inputs) -> bool:
    """One whole number for each sample, of which the largest is the size of another input's axis."""
    if array.ndim != 1 or array.dtype.kind != "i" or array.size < 2 or role.rows or role.is_label or array.min() < 1:
        return False
    return any(array.max() in x.shape[1:] and len(x) == len(array) for x in inputs.arrays() if x.ndim > 1)


def _is_data(array: np.ndarray) -> bool:
    """Pixels and samples of sound are whole numbers too. Steps, counts and classes are told by how few they are."""
    if not (is_float(array.dtype) or array.dtype.name in ("uint8", "int16")) or array.size < 2:
        return False
    if not np.isfinite(array).all() or is_mask(array) or is_constant(array):
        return False
    return not _is_whole(array) or (array.ndim > 1 and len(np.unique(array)) > _FEW_NUMBERS)


def _is_sound(array: np.ndarray) -> bool:
    """Long rows around zero, in one or two channels. Silence shows the floor under a logarithm or a norm."""
    if not 0 < array.ndim <= 3 or array.shape[-1] < _LEAST_SAMPLES or max(array.shape[1:-1], default=1) > 2:
        return False
    return _is_data(array) and array.min() < 0 and not _is_normalised(array)


def _is_normalised(array: np.ndarray) -> bool:
    """Whether its rows are probabilities, their logarithms, or of length one."""
    rows = real(array)
    with np.errstate(over="ignore"):
        return any(np.allclose(each.sum(-1), 1, atol=1e-3) for each in (rows, np.exp(rows), rows * rows))


def _is_whole(array: np.ndarray) -> bool:
    return bool((array == np.rint(array)).all())


def _each(inputs: Inputs, extras: Sequence[T], change: Callable[[np.ndarray, T], np.ndarray]) -> Inputs:
    return inputs.with_arrays(map(change, inputs.arrays(), extras))
