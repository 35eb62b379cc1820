"""What a recorded run tells of each input, so that other values for it are valid ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import casts, made_of, moves
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LABEL
from onnxdiff.core.nested import leaves
from onnxdiff.core.operations import label

_UNSET_IGNORE_INDEX = -100
"""Every loss has this default, and the frameworks average otherwise over it. It counts only where labels hold it."""
_LONGEST_LIMIT = 4096
_COMPARISONS = frozenset({"eq", "ne", "equal", "notequal"})
_LIMITS = frozenset({"lt", "le", "gt", "ge", "lessthan", "lessequal", "greaterthan", "greaterequal", "clip"})


@dataclass(frozen=True)
class Role:
    rows: int | None = None
    """Of the smallest table in which its values are looked up."""
    special: tuple[int, ...] = ()
    """Values that some call treats apart, such as a padding id."""
    is_label: bool = False
    grows: bool = False
    """The model appends to it, as one that generates does. Its padding then belongs at the start."""
    unused: tuple[int, ...] = (0,)
    """Ids that are not drawn. Zero is padding in most vocabularies, whether or not a call says so."""
    is_state: bool = False
    """It is all zeros, and meets a weight or is appended to, as the first state of a stream is."""
    is_added_mask: bool = False
    """It is all zeros, and is added to the scores of an attention."""


def roles_of(inputs: Inputs, captures: Sequence[Capture]) -> list[Role]:
    """One for each of `inputs.arrays()`. The last capture is B's."""
    paths = [
        path for path, leaf in (*leaves(inputs.args), *leaves(dict(inputs.kwargs))) if isinstance(leaf, np.ndarray)
    ]
    if len(paths) != len(inputs.arrays()):
        return [Role()] * len(inputs.arrays())
    roles = [(_role(path, array, captures), array.shape) for path, array in zip(paths, inputs.arrays(), strict=True)]
    # A prompt's mask is padded where its ids are, though a model that generates one token never appends to the mask.
    prompts = {shape for role, shape in roles if role.grows and role.rows}
    return [replace(role, grows=True) if shape in prompts else role for role, shape in roles]


@dataclass(frozen=True)
class Limit:
    """A whole number that a call compares with or cuts at, as a sliding window does."""

    value: int
    length: int | None
    """Of the positions that it applies to, if it does. They may be frames, and so fewer than the input's."""


def limits_of(captures: Sequence[Capture]) -> list[Limit]:
    found = []
    for capture in captures:
        for call in (x for x in capture.calls if x.inputs and label(x.place.op) in _LIMITS | {"triu", "tril"}):
            operand = capture.values[call.inputs[0]]
            shape = operand.shape
            of_positions = shape and (not is_float(operand.dtype) or shape[-1:] == shape[-2:-1])
            length = shape[-1] if of_positions else None
            found += [Limit(abs(x), length) for x in _numbers(call) if abs(x) <= _LONGEST_LIMIT]
    return found


def _role(path: str, array: np.ndarray, captures: Sequence[Capture]) -> Role:
    if is_float(array.dtype):
        return Role(is_label=path.startswith(LABEL)) if array.any() else _role_of_zeros(path, captures)
    rows, special, unused = list[int](), set[int](), {0}
    grows = False
    for capture in captures:
        carriers = _carried(capture, [capture.inputs[path]] if path in capture.inputs else [])
        for call in _readers(capture, carriers):
            if "embedding" in (name := label(call.place.op)):
                tables = [capture.values[x] for x in call.inputs if capture.values[x].kind == "parameter"]
                rows += [table.shape[0] for table in tables[:1]]
            if isinstance(at := call.arguments.get("padding_idx"), int) and rows:
                # What is padding only to the port is no input that B's users give. The argument gets a note.
                (special if capture is captures[-1] else unused).add(at % rows[-1])
            if isinstance(at := call.arguments.get("ignore_index"), int) and at != _UNSET_IGNORE_INDEX:
                special.add(at)
            grows |= name == "concat" and call.inputs[0] in carriers and not carriers.issuperset(call.inputs)
            if name in _COMPARISONS:
                special.update(_numbers(call))
    return Role(min(rows, default=None), tuple(sorted(special)), path.startswith(LABEL), grows, tuple(unused))


def _role_of_zeros(path: str, captures: Sequence[Capture]) -> Role:
    is_state = is_added_mask = False
    for capture in (each for each in captures if path in each.inputs):
        carriers = _carried(capture, [capture.inputs[path]])
        for call in _readers(capture, carriers):
            roles = [role for role, value in zip(call.roles, call.inputs, strict=True) if value in carriers]
            name, later = label(call.place.op), _readers(capture, _carried(capture, call.outputs))
            to_softmax = name == "add" and any(label(each.place.op) == "softmax" for each in later)
            is_added_mask |= to_softmax or "attn_mask" in roles
            weighted = any(capture.values[value].kind == "parameter" for value in call.inputs)
            is_state |= (weighted or name == "concat") and not any("mask" in role for role in roles)
    return Role(is_label=path.startswith(LABEL), is_state=is_state and not is_added_mask, is_added_mask=is_added_mask)


def _readers(capture: Capture, values: set[str]) -> Iterator[Call]:
    return (call for call in capture.calls if not values.isdisjoint(call.inputs))


def _carried(capture: Capture, start: Iterable[str]) -> set[str]:
    """These values, and those that only rearrange them."""
    return made_of(capture.calls, start, lambda call: bool(call.inputs) and (moves(call) or casts(call)))


def _numbers(call: Call) -> Iterator[int]:
    values: list[Any] = list(call.arguments.values())
    return (value for value in values if type(value) is int)
