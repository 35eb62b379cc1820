"""What tells one defect from another, whichever seed met it: its symptom, and what the input must have to show it.

The failed test does not. One defect fails several, and two defects may fail the same.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.evaluation.gradient_audit import is_given
from onnxdiff.searching.cases import Case, Operand, function_of
from onnxdiff.searching.mutations import COUNTING
from onnxdiff.searching.resizing import resized
from onnxdiff.searching.screen import Alarm, phase_of
from onnxdiff.verify.experiment import Failed
from onnxdiff.verify.single.backward import GradientAuditFails
from onnxdiff.verify.single.invariants import is_view

FAILURE = "crash or error"
"""One symptom, since a kernel that reads the wrong memory does either."""
_FROZEN = "frozen operands"
LARGE_VALUES = "large values"
_LARGE = 20


@dataclass(frozen=True)
class Key:
    function: str
    phase: str
    symptom: str
    needs: frozenset[str]
    """For an alarm that has not been reduced: all that its case has."""
    operand: str = ""
    """Whose gradient is wrong, where that is part of the defect."""

    def explains(self, other: "Key") -> bool:
        """Whether the other case has all that this defect needs, and its symptom."""
        same = (self.function, self.phase, self.symptom) == (other.function, other.phase, other.symptom)
        return same and self.needs <= other.needs and self.operand in ("", other.operand)

    def needing(self, needs: Iterable[str]) -> "Key":
        """Which gradient goes wrong beside frozen operands follows from which are frozen."""
        needs = frozenset(needs)
        return replace(self, needs=needs, operand="" if _FROZEN in needs else self.operand)

    @property
    def name(self) -> str:
        """Files of accepted differences store it, so its words must stay."""
        symptom = f"{self.symptom} for {self.operand}" if self.operand else self.symptom
        return f"{symptom} with {', '.join(sorted(self.needs))}" if self.needs else symptom


@dataclass(frozen=True)
class Defect:
    key: Key
    witness: Alarm
    origin: str
    changes: tuple[str, ...]
    """The mutations that it needs, in words."""

    @property
    def may_be_clipped(self) -> bool:
        """Whether its gradient may be the right one, of a result that stops growing."""
        if not isinstance(self.witness, GradientAuditFails) or LARGE_VALUES not in self.key.needs:
            return False
        return not (self.witness.audit.nonfinite or self.witness.audit.missing)


@dataclass(frozen=True)
class Condition:
    name: str
    holds: Callable[[Case], bool]
    without: Callable[[Case], Case]
    simplifies: bool = True
    """Whether the case without it is surely as valid, and so makes the better reproducer."""


def key_of(case: Case, alarm: Alarm) -> Key:
    key = Key(function_of(alarm.call.place.op), phase_of(alarm), "wrong result", features(case))
    if isinstance(alarm, GradientAuditFails):
        # The first operand has another name in each spelling of a function, and a list has any number of them.
        first, own = (re.sub(r"\W.*", "", role) for role in (alarm.call.roles[0], alarm.audit.operand))
        return replace(key, symptom="wrong gradient", operand="input" if own == first else own)
    if isinstance(alarm.found, Failed):
        return replace(key, symptom=FAILURE)
    if alarm.test == "broadcast":
        return replace(key, symptom="wrong broadcast")
    if alarm.test == "operand":
        return replace(key, symptom="overwritten operand")
    return replace(key, symptom="wrong gradient") if alarm.trained else key


def features(case: Case) -> frozenset[str]:
    return frozenset([*(each.name for each in CONDITIONS if each.holds(case)), *other_arguments(case)])


def other_arguments(case: Case) -> list[str]:
    return [f"another {name}" for name in case.overrides]


def with_values(operand: Operand, values: np.ndarray) -> Operand:
    """The elements of an expanded view share their memory, and so stay equal."""
    array = np.asarray(values, operand.array.dtype)
    first = tuple(slice(None) if stride else slice(1) for stride in operand.strides or ())
    return replace(operand, array=np.broadcast_to(array[first], array.shape).copy())


def _with_each(case: Case, change: Callable[[Operand], Operand]) -> Case:
    return replace(case, operands=tuple(map(change, case.operands)))


def _of_values(
    name: str, has: Callable[[np.ndarray], object], change: Callable[[np.ndarray], np.ndarray], *, simplifies: bool
) -> Condition:
    def holds(operand: Operand) -> bool:
        return is_float(operand.array.dtype) and bool(has(operand.array))

    def changed(operand: Operand) -> Operand:
        return with_values(operand, change(operand.array)) if holds(operand) else operand

    return Condition(name, lambda x: any(map(holds, x.operands)), lambda x: _with_each(x, changed), simplifies)


def _of_dtype(name: str, *dtypes: str) -> Condition:
    def in_float32(case: Case) -> Case:
        operands, old = list(case.operands), case.arrays[0].dtype
        for at, (array, role) in enumerate(zip(case.arrays, case.seed.operation.roles, strict=True)):
            if array.dtype == old and (is_float(old) or not COUNTING.search(role)):
                operands[at] = replace(operands[at], array=array.real.astype(np.float32))
        return replace(case, operands=tuple(operands))

    return Condition(name, lambda case: case.arrays[0].dtype.name in dtypes, in_float32, simplifies=False)


def _frozen(case: Case) -> list[int]:
    return [at for at in case.floats if not (case.operands[at].trained or is_given(case.seed.operation.roles[at]))]


def _thawed(case: Case) -> Case:
    frozen = _frozen(case)
    operands = (replace(x, trained=True) if at in frozen else x for at, x in enumerate(case.operands))
    return replace(case, operands=tuple(operands))


def _ordinary(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.1, 0.9, shape)


def _filled(operand: Operand) -> Operand:
    if operand.array.size:
        return operand
    shape = tuple(size or 2 for size in operand.array.shape)
    return Operand(_ordinary(shape).astype(operand.array.dtype), operand.trained)


def _with_an_axis(operand: Operand) -> Operand:
    return operand if operand.array.ndim else resized(operand, (2,))


def _untied(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, _ordinary(x.shape) / 4, x * (1 - _ordinary(x.shape) / 4))


def _is_large(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(x) & (np.abs(x) > _LARGE))


CONDITIONS = (
    Condition(
        "a view",
        lambda case: any(x.strides and is_view(x.traits("cpu")) for x in case.operands),
        lambda case: _with_each(case, lambda x: Operand(x.array, x.trained)),
    ),
    Condition(_FROZEN, lambda case: bool(_frozen(case)), _thawed),
    _of_values(
        "a NaN or an infinity",
        lambda x: not np.isfinite(x).all(),
        lambda x: np.where(np.isfinite(x), x, _ordinary(x.shape)),
        simplifies=True,
    ),
    _of_values(
        LARGE_VALUES,
        lambda x: _is_large(x).any(),
        lambda x: np.where(_is_large(x), np.sign(x) * np.log10(np.abs(x) + 1), x),
        simplifies=False,
    ),
    _of_values("zeros or ties", lambda x: not x.all() or np.unique(x).size < x.size, _untied, simplifies=False),
    Condition("an empty operand", lambda x: not all(a.size for a in x.arrays), lambda x: _with_each(x, _filled), False),
    Condition("an operand with no axis", lambda x: not x.arrays[0].ndim, lambda x: _with_each(x, _with_an_axis), False),
    _of_dtype("16-bit floats", "float16", "bfloat16"),
    _of_dtype("float64", "float64"),
    _of_dtype("complex numbers", "complex64", "complex128"),
    _of_dtype("integers", "int32", "int64"),
)
