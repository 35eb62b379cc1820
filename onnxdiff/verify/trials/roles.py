"""What a recorded run tells of each input, so that other values for it are valid ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


def roles_of(inputs: Inputs, captures: Sequence[Capture]) -> list[Role]:
    """One for each of `inputs.arrays()`. The last capture is B's."""
    paths = [
        path for path, leaf in (*leaves(inputs.args), *leaves(dict(inputs.kwargs))) if isinstance(leaf, np.ndarray)
    ]
    if len(paths) != len(inputs.arrays()):
        return [Role()] * len(inputs.arrays())
    return [_role(path, array, captures) for path, array in zip(paths, inputs.arrays(), strict=True)]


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
    rows, special, unused = list[int](), set[int](), {0}
    grows = False
    for capture in captures if not is_float(array.dtype) else ():
        carriers = {capture.inputs[path]} if path in capture.inputs else set()
        carriers |= _carried(capture, carriers)
        for call in (x for x in capture.calls if not carriers.isdisjoint(x.inputs)):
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


def _carried(capture: Capture, start: set[str]) -> set[str]:
    """The values that only rearrange these."""
    return made_of(capture.calls, start, lambda call: bool(call.inputs) and (moves(call) or casts(call)))


def _numbers(call: Call) -> Iterator[int]:
    values: list[Any] = list(call.arguments.values())
    return (value for value in values if type(value) is int)
