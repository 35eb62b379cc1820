"""Operators that only move elements. They work on arrays of any dtype, and errors move with their values."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from onnxdiff.core.fragment import JOINERS
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import NoRule, Rule, Step

Given = Mapping[str, Any]
Array = np.ndarray


def _reshape(given: Given, x: Array, shape: Array) -> Array:
    keep_zero = given.get("allowzero")
    return x.reshape([n if n or keep_zero else x.shape[axis] for axis, n in enumerate(shape.ravel().tolist())])


def _flatten(given: Given, x: Array) -> Array:
    axis = given.get("axis", 1)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def _slice(
    _: Given, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for position, (start, end) in enumerate(zip(starts.ravel().tolist(), ends.ravel().tolist(), strict=True)):
        axis = position if axes is None else axes.ravel()[position]
        index[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else steps.ravel()[position])
    return x[tuple(index)]


def _pieces(x: Array, sizes: Array, axis: int) -> list[Array]:
    cuts = np.cumsum(sizes)[:-1] if sizes.ndim else np.arange(int(sizes), x.shape[axis], int(sizes))
    return np.split(x, cuts, axis)


def _split(given: Given, x: Array, sizes: Array | None = None) -> tuple[Array, ...]:
    axis = given.get("axis", 0)
    return tuple(_pieces(x, np.array(-(-x.shape[axis] // given["outputs"])) if sizes is None else sizes, axis))


def _split_to_sequence(given: Given, x: Array, sizes: Array | None = None) -> list[Array]:
    axis = given.get("axis", 0)
    pieces = _pieces(x, np.array(1) if sizes is None else sizes, axis)
    return pieces if sizes is not None or given.get("keepdims", 1) else [piece.squeeze(axis) for piece in pieces]


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _gather_nd(given: Given, x: Array, indices: Array) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[: given.get("batch_dims", 0)]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


def _scattered(given: Given, x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    if given.get("reduction", "none") != "none":
        raise NoRule
    y = np.array(x, np.result_type(x, updates))
    y[index] = updates
    return y


def _depth_to_space(given: Given, x: Array) -> Array:
    (n, c, h, w), b = x.shape, given["blocksize"]
    if given.get("mode", "DCR") == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(given: Given, x: Array) -> Array:
    (n, c, h, w), b = x.shape, given["blocksize"]
    return x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4).reshape(n, c * b * b, h // b, w // b)


def _pad(given: Given, x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    x = x[tuple(slice(max(-left, 0), n + min(right, 0)) for n, (left, right) in zip(x.shape, widths, strict=True))]
    if given.get("mode", "constant") != "constant":
        return np.pad(x, widths.clip(0), given["mode"])
    return np.pad(x, widths.clip(0), constant_values=0 if fill is None else fill.item())


def _triangle(given: Given, x: Array, diagonal: Array | None = None) -> Array:
    return (np.triu if given.get("upper", 1) else np.tril)(x, 0 if diagonal is None else diagonal.item())


MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda _, x: x,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Transpose": lambda given, x: x.transpose(given.get("perm")),
    "Squeeze": lambda _, x, axes=None: x.squeeze(None if axes is None else tuple(axes.ravel())),
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, tuple(axes.ravel())),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda given, *xs: np.concatenate(xs, given["axis"]),
    "Expand": lambda _, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel()))),
    "Tile": lambda _, x, repeats: np.tile(x, repeats),
    "Gather": lambda given, x, indices: np.asarray(np.take(x, indices, given.get("axis", 0))),
    "GatherElements": lambda given, x, indices: x[_element_index(indices, given.get("axis", 0))],
    "GatherND": _gather_nd,
    "ScatterElements": lambda given, x, at, new: _scattered(given, x, _element_index(at, given.get("axis", 0)), new),
    "ScatterND": lambda given, x, at, new: _scattered(given, x, tuple(np.moveaxis(at, -1, 0)), new),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Pad": _pad,
    "Trilu": _triangle,
    "SplitToSequence": _split_to_sequence,
    "SequenceConstruct": lambda _, *xs: list(xs),
    "SequenceAt": lambda _, xs, position: xs[position.item()],
    "ConcatFromSequence": lambda given, xs: (np.stack if given.get("new_axis") else np.concatenate)(xs, given["axis"]),
}
"""Each takes the attributes, with the number of `outputs` among them, and then the operands."""

_SECOND_DATA = {"Pad": 2, "ScatterElements": 2, "ScatterND": 2}


def _part(operand: Any, name: str) -> Any:
    if isinstance(operand, list):
        return [getattr(item, name) for item in operand]
    return None if operand is None else getattr(operand, name)


def _paired(value: Any, error: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_paired(item, None if error is None else error[i]) for i, item in enumerate(value))
    return Bounded(np.asarray(value), None if error is None else np.asarray(error))


def _move(step: Step) -> Any:
    function, given = MOVES[step.op], {**step.attributes, "outputs": step.outputs}
    values = [_part(operand, "value") for operand in step.operands]
    value = function(given, *values)
    data = range(len(values)) if step.op in JOINERS else (0, _SECOND_DATA.get(step.op))
    tensors = [(i, x) for i, item in enumerate(step.operands) for x in (item if isinstance(item, list) else [item])]
    inexact = [(i, x) for i, x in tensors if x is not None and x.error is not None and x.error.any()]
    if not inexact:
        return _paired(value, None)
    errors = [_part(x, "radius") if i in data else values[i] for i, x in enumerate(step.operands)]
    error = function(given, *errors)
    if any(i not in data for i, _ in inexact):
        if not step.op.startswith("Gather"):
            raise NoRule
        # An uncertain index could have picked any element: find the results that depend on one.
        index, sources = step.operands[1], np.arange(step.x.value.size).reshape(step.x.shape)
        other = np.where(index.radius > 0, (index.value == 0).astype(np.int64) * -1, index.value)
        error = np.where(function(given, sources, index.value) == function(given, sources, other), error, np.inf)
    return _paired(value, error)


def _filled(step: Step) -> Bounded:
    fill = step.attributes.get("value", np.zeros(1, np.float32))
    return Bounded(np.broadcast_to(fill.reshape(()), tuple(step.x.value.ravel())))


RULES: dict[str, Rule] = {
    **dict.fromkeys(MOVES, _move),
    "Shape": lambda step: Bounded(
        np.array(step.x.shape[step.attributes.get("start") : step.attributes.get("end")], np.int64)
    ),
    "Size": lambda step: Bounded(np.array(step.x.value.size, np.int64)),
    "ConstantOfShape": _filled,
}
