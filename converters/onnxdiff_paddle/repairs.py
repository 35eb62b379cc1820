"""Rewrites of a saved Paddle program that keep its meaning and get it past paddle2onnx's faults."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count
from typing import Any

Json = dict[str, Any]

_CHANNELS_FIRST = {"NHWC": "NCHW", "NDHWC": "NCDHW"}
# Operators whose `data_format` only says where the channels of their first input and first output are.
_LAYOUT_OPERATORS = ("conv2d", "conv3d", "pool2d", "pool3d", "_interp", "batch_norm", "group_norm")


def repair(saved: Json) -> None:
    block = saved["program"]["regions"][0]["blocks"][0]
    values = {value["%"]: value for op in block["ops"] for value in _outputs(op)}
    fresh = count(max(values, default=0) + 1)
    for op in block["ops"]:
        _narrow_doubles(op)
        _count_axes_from_the_front(op)
    block["ops"] = [new for op in block["ops"] for new in _with_channels_first(op, values, fresh)]


def _narrow_doubles(op: Json) -> None:
    """Paddle 3.3 saves float attributes as doubles, which paddle2onnx reads as garbage. `full` always had one."""
    if op["#"] != "1.full":
        for held in _attributes(op).values():
            for item in held["D"] if held["#"] == "0.a_array" else [held]:
                if item["#"] == "0.a_f64":
                    item["#"] = "0.a_f32"


def _count_axes_from_the_front(op: Json) -> None:
    """paddle2onnx copies a permutation as it is, and ONNX allows no negative axis in one."""
    if op["#"] == "1.transpose":
        axes = _attributes(op)["perm"]["D"]
        for axis in axes:
            axis["D"] %= len(axes)


def _with_channels_first(op: Json, values: dict[int, Json], fresh: Iterator[int]) -> list[Json]:
    """paddle2onnx refuses channels-last convolution, pooling and resizing, and ignores the layout of a batch norm."""
    layout = _attributes(op).get("data_format", {})
    if layout.get("D") not in _CHANNELS_FIRST or not any(part in op["#"] for part in _LAYOUT_OPERATORS):
        return [op]
    layout["D"] = _CHANNELS_FIRST[layout["D"]]
    source, result = values[op["I"][0]["%"]], op["O"][0]
    last = len(_shape(source)) - 1
    inward, outward = [0, last, *range(1, last)], [0, *range(2, last + 1), 1]
    inner_source, inner_result = _permuted(source, inward, next(fresh)), _permuted(result, inward, next(fresh))
    op["I"][0], op["O"][0] = {"%": inner_source["%"]}, inner_result
    return [_transpose(source, inward, inner_source), op, _transpose(inner_result, outward, result)]


def _transpose(source: Json, permutation: Sequence[int], result: Json) -> Json:
    axes = {"#": "0.a_array", "D": [{"#": "0.a_i32", "D": axis} for axis in permutation]}
    return {"#": "1.transpose", "A": [{"AT": axes, "N": "perm"}], "I": [{"%": source["%"]}], "O": [result], "OA": []}


def _permuted(value: Json, permutation: Sequence[int], number: int) -> Json:
    other = {**deepcopy(value), "%": number}
    _shape(other)[:] = [_shape(value)[axis] for axis in permutation]
    return other


def _shape(value: Json) -> list[int]:
    return value["TT"]["D"][1]


def _outputs(op: Json) -> list[Json]:
    return op["O"] if isinstance(op["O"], list) else [op["O"]]


def _attributes(op: Json) -> dict[str, Json]:
    return {attribute["N"]: attribute["AT"] for attribute in op.get("A", ()) if isinstance(attribute, dict)}
