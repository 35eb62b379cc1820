"""Common operators that paddle2onnx does not know or writes at great length, in terms of others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

Value = Any


def lower(program: paddle.static.Program) -> None:
    block = program.global_block()
    for op in [op for op in block.ops if op.name() in (*_RULES, "pd_op.broadcast_tensors")]:
        paddle.pir.set_insertion_point(op)
        if rule := _RULES.get(op.name()):
            op.result(0).replace_all_uses_with(rule(op.attrs(), *op.operands_source()))
            block.remove_op(op)
        else:
            _lower_broadcast(block, op)
    paddle.pir.reset_insertion_point_to_end()


def _lower_broadcast(block: paddle.pir.Block, op: paddle.pir.Operation) -> None:
    """Indexing with several tensors has one. It takes and gives a list, which other operators pack and unpack."""
    pack, (unpack,) = op.operand_source(0).get_defining_op(), op.result(0).all_used_ops()
    for source, result in zip(pack.operands_source(), unpack.results(), strict=True):
        result.replace_all_uses_with(_expanded(source, result.shape))
    for each in (unpack, op, pack):
        block.remove_op(each)


def _expanded(x: Value, shape: Sequence[int]) -> Value:
    return x if list(x.shape) == list(shape) else paddle.expand(x, shape)


def _flip(attributes: Mapping[str, Any], x: Value) -> Value:
    """paddle2onnx would cut the tensor into one piece for each position."""
    axes = {axis % x.ndim for axis in attributes["axis"]}
    return x[tuple(slice(None, None, -1 if axis in axes else None) for axis in range(x.ndim))]


def _embedding(attributes: Mapping[str, Any], ids: Value, table: Value) -> Value:
    """paddle2onnx would clear the padding row with a constant as large as the table."""
    rows, padding = paddle.nn.functional.embedding(ids, table), attributes["padding_idx"]
    return rows if padding < 0 else rows * paddle.cast(ids != padding, table.dtype).unsqueeze(-1)


def _masked_fill(_: Mapping[str, Any], x: Value, mask: Value, value: Value) -> Value:
    fill = value if value.dtype == x.dtype else paddle.cast(value, x.dtype)
    shape = paddle.broadcast_shape(x.shape, mask.shape)
    return paddle.where(*(_expanded(each, shape) for each in (mask, fill, x)))


def _addmm(attributes: Mapping[str, Any], offset: Value, x: Value, y: Value) -> Value:
    return _scaled(paddle.matmul(x, y), attributes["alpha"]) + _scaled(offset, attributes["beta"])


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _channel_shuffle(attributes: Mapping[str, Any], x: Value) -> Value:
    axis = 1 if attributes["data_format"] == "NCHW" else 3
    groups, order = attributes["groups"], list(range(5))
    order[axis : axis + 2] = axis + 1, axis
    split = [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]]
    return x.reshape(split).transpose(order).reshape(x.shape)


def _pixel_unshuffle(attributes: Mapping[str, Any], x: Value) -> Value:
    factor = attributes["downscale_factor"]
    if attributes["data_format"] == "NCHW":
        batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // factor, x.shape[3] // factor
        blocks = x.reshape([batch, channels, height, factor, width, factor]).transpose([0, 1, 3, 5, 2, 4])
        return blocks.reshape([batch, channels * factor**2, height, width])
    batch, height, width, channels = x.shape[0], x.shape[1] // factor, x.shape[2] // factor, x.shape[3]
    blocks = x.reshape([batch, height, factor, width, factor, channels]).transpose([0, 1, 3, 5, 2, 4])
    return blocks.reshape([batch, height, width, channels * factor**2])


_RULES: dict[str, Callable[..., Value]] = {
    "pd_op.addmm": _addmm,
    "pd_op.channel_shuffle": _channel_shuffle,
    "pd_op.embedding": _embedding,
    "pd_op.flip": _flip,
    "pd_op.masked_fill": _masked_fill,
    "pd_op.mean_all": lambda _, x: paddle.mean(x),
    "pd_op.pixel_unshuffle": _pixel_unshuffle,
}
