"""Follow a sharded axis through a call's ONNX nodes, to see which axis of the results it becomes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Literal

import numpy as np
import onnx

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.layout import Shape
from onnxdiff.core.protos import attributes, static_shape
from onnxdiff.ranks.placement import Shard

Fate = Shard | Literal["summed", "lost"] | None
"""`summed`: the call sums or picks along the axis. `lost`: it cuts across the pieces. None: the axis plays no part."""


def follow(capture: Capture, call: Call, position: int, shard: Shard) -> list[Fate]:
    """For each result, given that this operand is sharded."""
    if call.fragment is None:
        own = capture.values[call.inputs[position]].shape
        return [_broadcast(shard, own, capture.values[name].shape) for name in call.outputs]
    graph, shapes = call.fragment.model.graph, _shapes(call.fragment)
    fates: dict[str, Fate] = {graph.input[position].name: shard}
    for node in graph.node:
        for name in node.output if node.op_type != "Shape" else ():
            found = []
            for port, source in enumerate(node.input):
                fate, before, after = fates.get(source), shapes.get(source), shapes.get(name)
                if isinstance(fate, Shard):
                    known = before is not None and after is not None and fate.axis < len(before)
                    fate = _through(node, port, fate, before or (), after or (), call.fragment) if known else "lost"
                found.append(fate)
            fates[name] = strongest(found)
    return [fates.get(value.name) for value in graph.output]


def strongest(fates: Iterable[Fate]) -> Fate:
    return min(fates, key=lambda x: 0 if isinstance(x, Shard) else ("summed", "lost", None).index(x) + 1, default=None)


@lru_cache(maxsize=1024)
def _shapes(fragment: Fragment) -> Mapping[str, Shape | None]:
    graph = onnx.shape_inference.infer_shapes(fragment.model, data_prop=True).graph
    found = {value.name: static_shape(value.type) for value in (*graph.input, *graph.value_info, *graph.output)}
    return found | {name: array.shape for name, array in fragment.constants.items()}


def _through(node: onnx.NodeProto, port: int, shard: Shard, before: Shape, after: Shape, fragment: Fragment) -> Fate:
    op, axis, given = node.op_type, shard.axis, attributes(node)
    constants = [fragment.constants.get(name) for name in node.input] + [None] * 4

    def at(new: int | None) -> Fate:
        return "summed" if new is None else replace(shard, axis=new)

    def axes(constant: np.ndarray | None, rank: int) -> list[int]:
        listed = constant if constant is not None and constant.size else given.get("axes", given.get("axis"))
        listed = range(rank) if listed is None else listed
        return [int(each) % rank for each in np.ravel(listed)]

    if op == "Transpose":
        return at(given.get("perm", list(range(len(before)))[::-1]).index(axis))
    if op == "Unsqueeze":
        return at([each for each in range(len(after)) if each not in axes(constants[1], len(after))][axis])
    if op.startswith(("Reduce", "Arg")) or (op == "Squeeze" and constants[1] is not None):
        gone = axes(constants[1], len(before))
        if axis not in gone:
            return at(axis if len(after) == len(before) else axis - sum(each < axis for each in gone))
        return _reshaped(shard, before, after) if op == "Squeeze" else "summed"
    if op in ("Reshape", "Flatten", "Squeeze"):
        return _reshaped(shard, before, after)
    if op == "MatMul":
        inner = max(len(before) - 1 - port, 0)
        return at(None if axis == inner else max(axis + len(after) - len(before), 0))
    if op == "Gemm" and port < 2:
        return at(port if axis ^ given.get("transB" if port else "transA", 0) == port else None)
    if op == "Einsum" and "..." not in given["equation"]:
        operands, _, result = given["equation"].replace(" ", "").partition("->")
        letter = operands.split(",")[port][axis]
        return at(result.index(letter) if letter in result else None)
    if op == "Conv" and (port or axis == 1):
        return at(1 if axis == 0 or (port == 0 and given.get("group", 1) > 1) else None)
    if op in ("BatchNormalization", "InstanceNormalization") and port:
        return at(1)
    if op in ("LSTM", "GRU", "RNN"):
        return at(len(after) - 2) if port in (0, 5, 6) and axis == 1 else "lost"
    if op == "Gather":
        along = given.get("axis", 0) % len(_shapes(fragment).get(node.input[0]) or (1,))
        if port or axis != along:
            return at(along + axis if port else axis + (axis > along) * (len(after) - len(before)))
        return "summed" if constants[1] is None else "lost"
    if op == "GatherElements" and not port and axis == given.get("axis", 0) % len(before):
        return "summed"
    if op in ("Slice", "Split", "Concat") and len(after) == len(before):
        blocks, left = divmod(after[axis] * shard.blocks, before[axis] or 1)
        return "lost" if left or not blocks else replace(shard, blocks=blocks)
    return _broadcast(shard, before, after)


def _broadcast(shard: Shard, before: Shape, after: Shape) -> Fate:
    """Most nodes keep their axes, add some in front, or drop some at the end."""
    axis = shard.axis + max(len(after) - len(before), 0)
    if axis >= len(after):
        return "summed"
    return replace(shard, axis=axis) if before[shard.axis] in (1, after[axis]) else "lost"


def _reshaped(shard: Shard, before: Shape, after: Shape) -> Fate:
    outer = prod(before[: shard.axis]) * shard.blocks
    starts = [prod(after[:axis]) for axis in range(len(after))]
    if not outer or not all(after):
        return "lost"
    if outer in starts:
        axis = starts.index(outer)
        # A lone head that vanishes joins the axis before it, unless its features or its repeats follow it.
        if axis and before[shard.axis] == 1 < after[axis] and len(before) < 5 and not 1 < shard.axis == len(before) - 2:
            return replace(shard, axis=axis - 1, blocks=after[axis - 1])
        return Shard(axis, 1, shard.rows)
    for axis in reversed(range(len(after))):
        if outer % starts[axis] == 0 and after[axis] % (outer // starts[axis]) == 0:
            return replace(shard, axis=axis, blocks=outer // starts[axis])
    return "lost"
