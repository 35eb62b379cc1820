"""Which arguments of two calls say the same thing. To teach it a new one, add a row."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.framework import Spelling
from onnxdiff.core.operations import label
from onnxdiff.core.registry import framework_named, frameworks
from onnxdiff.core.report import Both


def _opposite(value: Any) -> bool:
    return not value


# Names that mean one thing in whichever framework has them. The others are in each converter's `Framework`.
SPELLINGS = (
    Spelling("dim", "axis"),
    Spelling("dims", "axis"),
    Spelling("axes", "axis"),
    Spelling("dims", "perm", operation="transpose"),
    Spelling("start_dim", "start_axis"),
    Spelling("end_dim", "stop_axis"),
    Spelling("eps", "epsilon"),
    Spelling("min_val", "min"),
    Spelling("max_val", "max"),
    Spelling("lambd", "threshold"),
    Spelling("ord", "p"),
    Spelling("exponent", "other"),
    Spelling("y", "other"),
    Spelling("size", "shape", operation="reshape"),
    Spelling("dropout_p", "dropout"),
    Spelling("correction", "unbiased", bool, int),
    Spelling("exclusive", "count_include_pad", _opposite, _opposite),
    Spelling("time_major", "batch_first", _opposite, _opposite),
    Spelling("direction", "bidirectional", lambda v: v != "forward", lambda v: "bidirect" if v else "forward"),
    Spelling("beta", "delta", operation="smoothl1loss"),
    Spelling("kernel_sizes", "kernel_size"),
    Spelling("paddings", "padding"),
)

EXPLANATIONS = {
    "count_include_pad": "One leaves padding out of the average, and the other counts it.",
    "batch_first": "One takes the first axis for the batch, and the other for time.",
    "approximate": "One uses the tanh approximation, and the other the exact form.",
    "align_mode": "They sample other positions.",
    "unbiased": "One divides by n - 1, and the other by n.",
    "ceil_mode": "One keeps a last, partial window, and the other drops it.",
}

# These change how a result is stored or labelled, or are judged in another phase.
_PLACEMENT = ("data_format", "data_layout", "device", "dtype", "inplace", "memory_format", "non_blocking", "out")
_EXTRAS = ("cudnn_enable", "cudnn_enabled", "name", "need_weights", "return_indices", "return_mask", "use_cudnn")
IRRELEVANT = frozenset({*_PLACEMENT, *_EXTRAS, "momentum", "requires_grad", "sparse"})
SCALARS = frozenset({"other", "y", "exponent"})
"""The names of an operator's second operand, where that is a plain number."""
SIZES = frozenset({"shape", "size", "output_size", "repeat_times", "repeats", "kernel_size"})
"""Arguments that code often computes from a tensor's shape."""
OPTIONAL = frozenset({"padding_idx", "max_norm"})
"""Arguments that None switches off."""
_SYNONYMS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic", "prod": "mul", "multiply": "mul"}


@dataclass(frozen=True)
class Stated:
    """How one call states a meaning. Without a spelling, its framework has the value built in."""

    value: Any
    written: Any
    spelling: Spelling | None

    def __str__(self) -> str:
        if self.spelling and self.spelling.name in SCALARS and isinstance(self.written, int | float):
            return f"the constant {self.written:.8g}"
        if self.spelling:
            return f"{self.spelling.name}={self.written!r}"
        return f"a fixed {self.value:.7g}" if isinstance(self.value, float) else f"a fixed {self.value!r}"


@dataclass(frozen=True)
class Difference(Both[Stated]):
    meaning: str
    a: Stated
    b: Stated

    def correction(self, side: str) -> dict[str, Any]:
        """The argument that would give this side the other's meaning, if it has one."""
        own, other = (self.a, self.b) if side == "a" else (self.b, self.a)
        if own.spelling is None:
            return {}
        value = other.value
        if isinstance(value, list) and len(set(map(repr, value))) == 1 and not isinstance(own.written, list):
            value = value[0]
        return {own.spelling.name: own.spelling.write(value)}


def meanings(call: Call) -> dict[str, Stated]:
    """What the call's arguments state, and what its framework has built in, by names that all frameworks share."""
    framework, operation = framework_named(call.place.op.partition(".")[0]), label(call.place.op)
    stated = {name: Stated(value, value, None) for name, value in framework.built_in.get(operation, {}).items()}
    for name, value in call.arguments.items():
        spelling = spelling_of(call.place.op, name)
        # Of two arguments for one thing, as `unbiased` and `correction` are, the one that turns it off counts.
        is_off = (known := stated.get(spelling.meaning)) and known.spelling and known.value is False
        if (value is not None and not is_off) or not known:
            stated[spelling.meaning] = Stated(value if value is None else spelling.read(value), value, spelling)
    if "kernel_size" in stated and "stride" in stated and not stated["stride"].value:
        stated["stride"] = Stated(stated["kernel_size"].value, stated["stride"].written, stated["stride"].spelling)
    return stated


@cache
def spelling_of(op: str, name: str) -> Spelling:
    rows = (*SPELLINGS, *framework_named(op.partition(".")[0]).spellings)
    fitting = [row for row in rows if row.name == name and row.operation in (None, label(op))]
    return fitting[-1] if fitting else Spelling(name, name)


def aliases(name: str) -> list[str]:
    """The other frameworks' names for an argument."""
    return [row.name for row in SPELLINGS if row.meaning == name != row.name and row.is_alias]


def built_in_elsewhere(call: Call) -> Arguments:
    """The call's arguments that another framework has built in with another value, and those values."""
    framework, operation = call.place.op.partition(".")[0], label(call.place.op)
    rows = (other.built_in.get(operation, {}) for name, other in frameworks().items() if name != framework)
    return {name: x for row in rows for name, x in row.items() if not same_argument(call.arguments.get(name, x), x, 0)}


def differences(a: Call, b: Call, rank: int, skipped: frozenset[str] = IRRELEVANT) -> list[Difference]:
    """`rank` is that of the calls' first operand, by which a negative axis is read."""
    stated_a, stated_b = meanings(a), meanings(b)
    return [
        Difference(meaning, own, stated_b[meaning])
        for meaning, own in stated_a.items()
        if meaning in stated_b and meaning not in skipped
        if not same_argument(own.value, stated_b[meaning].value, rank if meaning.endswith("axis") else 0)
    ]


def same_argument(a: Any, b: Any, rank: int = 0) -> bool:
    """A number equals a list of that number, and with a `rank` a negative axis equals its positive one."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return all(same_argument(x, y, rank) for x, y in zip(a, b, strict=True))
    if isinstance(a, list) and a:
        return all(same_argument(x, b, rank) for x in a)
    if isinstance(b, list) and b:
        return all(same_argument(a, y, rank) for y in b)
    if rank and isinstance(a, int) and isinstance(b, int):
        return a % rank == b % rank
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=5e-7)
    if isinstance(a, str) and isinstance(b, str):
        return _SYNONYMS.get(a, a) == _SYNONYMS.get(b, b)
    return bool(a == b) or not (a or b)
