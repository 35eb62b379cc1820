"""Give a case other sizes, and keep what else could matter: its values, and how its operands lie in memory."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxdiff.core.layout import Shape
from onnxdiff.searching.cases import Case, Operand

Steps = Callable[[Case], Iterator[tuple[Hashable, Callable[[], Case]]]]
"""Smaller forms of a case, the boldest first. One whose tag was refused is not made again."""

_NO_SIZE = re.compile(r"axis|axes|dims?\d?$|perm")
_LONG_AXIS = 48
_LEAST_AXIS, _FEW_ELEMENTS = 3, 40
"""An axis gets shorter only in a case with more elements. A normalisation of two numbers makes a poor bug report."""


def resized(operand: Operand, shape: Shape, *, from_end: bool = False) -> Operand:
    """Each axis is cut or repeated. With another number of axes no layout can be kept."""
    array = operand.array
    if array.shape == shape:
        return operand
    if array.ndim != len(shape) or not array.size:
        return Operand(np.resize(array, shape), operand.trained)
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        if old != new:
            array = array.take(np.arange(new) + (old - new if from_end else 0), axis, mode="wrap")
    if operand.strides is None:
        return Operand(array, operand.trained)
    strides = _strides_like(operand.array.shape, operand.strides, shape)
    return Operand(array, operand.trained, strides, min(operand.offset, max(*strides, 1)))


def _strides_like(old: Shape, strides: Sequence[int], new: Shape) -> Shape:
    """The axes keep their order in memory, and a gap between two of them stays, as small as it can be."""
    found, old_extent, extent = [0] * len(new), 1, 1
    for axis in sorted(range(len(new)), key=lambda axis: (abs(strides[axis]), old[axis] > 1)):
        if stride := abs(strides[axis]):
            found[axis] = extent + (stride > old_extent and old[axis] > 1)
            extent = found[axis] * new[axis]
            old_extent = stride * old[axis] if old[axis] > 1 else old_extent
    return tuple(found)


def shrunk(case: Case, steps: Steps, accepts: Callable[[Case], bool]) -> Case:
    refused: set[Hashable] = set()
    while step := next((each for each in steps(case) if each[0] not in refused), None):
        if accepts(smaller := step[1]()):
            case = smaller
        else:
            refused.add(step[0])
    return case


def down_to(elements: int, case: Case) -> Iterator[tuple[Hashable, Callable[[], Case]]]:
    """For a model's calls, which are far larger than a test needs."""
    for old in _sizes(case) if _elements(case) > elements else ():
        new = half = (old + 1) // 2
        while new > _LONG_AXIS:
            new = (new + 1) // 2
        for each in (new, half):
            yield from _together(case, old, each, False)


def to_the_least(case: Case) -> Iterator[tuple[Hashable, Callable[[], Case]]]:
    """Axes of one size change together first, since that keeps most calls valid."""
    for old in _sizes(case):
        for new, from_end in _parts(old, case):
            yield from _together(case, old, new, from_end)
    for at, array in enumerate(case.arrays):
        for axis, old in enumerate(array.shape):
            for new, from_end in _parts(old, case):
                yield (at, axis, old, new, from_end), partial(_alone, case, at, axis, new, from_end)


def _parts(size: int, case: Case) -> list[tuple[int, bool]]:
    """The element that matters, such as a NaN, may lie in either half."""
    if size > _LEAST_AXIS:
        half = max((size + 1) // 2, _LEAST_AXIS)
        return [(_LEAST_AXIS, False), (half, False), (half, True)]
    return [(size - 1, False)] if size > 1 and _elements(case) > _FEW_ELEMENTS else []


def _sizes(case: Case) -> list[int]:
    return sorted({size for array in case.arrays for size in array.shape if size > 2}, reverse=True)


def _elements(case: Case) -> int:
    return sum(array.size for array in case.arrays)


def _together(case: Case, old: int, new: int, from_end: bool) -> Iterator[tuple[Hashable, Callable[[], Case]]]:
    """An argument of that size, such as a shape or a number of channels, may have to follow."""
    arguments = {**case.seed.operation.arguments, **case.overrides}
    following = {name: _with_size(value, old, new) for name, value in arguments.items() if not _NO_SIZE.search(name)}
    following = {name: value for name, value in following.items() if value != arguments[name]}
    for overrides in (following, {}):
        yield (old, new, from_end, bool(overrides)), partial(_all_of_size, case, old, new, from_end, overrides)


def _with_size(value: Any, old: int, new: int) -> Any:
    if isinstance(value, list):
        return [_with_size(each, old, new) for each in value]
    return new if type(value) is int and value == old else value


def _all_of_size(case: Case, old: int, new: int, from_end: bool, overrides: Mapping[str, Any]) -> Case:
    operands = []
    for operand in case.operands:
        shape = tuple(new if size == old else size for size in operand.array.shape)
        smaller = resized(operand, shape, from_end=from_end)
        array = smaller.array
        if array.dtype.kind == "i" and len(case.operands) > 1 and new <= array.max(initial=0) < old:
            # These may be indices into the axis that was cut.
            smaller = replace(smaller, array=np.where(array < 0, array, array % new))
        operands.append(smaller)
    # Integers may also count the axis's elements, as the numbers of boxes in each image do.
    counts = len(operands) > 1 and any(x.dtype.kind == "i" and old in (x.sum(), x.max(initial=0)) for x in case.arrays)
    doubt = max(case.doubt, 2 if counts else 1)
    return replace(case, operands=tuple(operands), overrides={**case.overrides, **overrides}, doubt=doubt)


def _alone(case: Case, at: int, axis: int, new: int, from_end: bool) -> Case:
    operands, shape = list(case.operands), case.arrays[at].shape
    operands[at] = resized(operands[at], (*shape[:axis], new, *shape[axis + 1 :]), from_end=from_end)
    # A lone operand has nothing that it must fit.
    return replace(case, operands=tuple(operands), doubt=max(case.doubt, 1) if len(operands) == 1 else 2)
