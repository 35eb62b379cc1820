"""Hold a call's result against second opinions that need no export: its own in float64, and other libraries'.

Neither defines what the call should give as an ONNX form does. So only a gap counts that anyone would call wrong, in a
result that does not jump when the operands move by their rounding.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import perturbed
from onnxdiff.core.program import leaves_order_open
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.opaque import bound_opaque
from onnxdiff.reference.sampling import typical_size
from onnxdiff.verify.single.invariants import Inconsistent, Test, first_apart

_FAR = 50.0
"""Beyond the other elements, so that a maximum or a minimum takes it."""


def visibly_apart(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each element. What the result's dtype cannot hold is expected to overflow."""
    if not is_float(found.dtype):
        return ~np.isclose(found, expected, tolerances.PLAINLY_WRONG, tolerances.VISIBLE, equal_nan=True)
    distance = gap(real(found), real(expected.astype(found.dtype)))
    if (distance <= tolerances.PLAINLY_WRONG**2).all():  # The least room that any element has.
        return np.zeros(distance.shape, bool)
    return np.asarray(distance > _room(found, expected))


def against_float64(side: Evaluator, call: Call) -> Inconsistent | None:
    inputs = _inputs(side, call)
    if not any(x.dtype == np.float32 for x in inputs):
        return None
    precise = side.native(call, [real(x) if is_float(x.dtype) else x for x in inputs])
    # A result of another dtype was asked for, and rounds by that.
    return _witness("float64", side, call, [x if x.dtype == np.float64 else None for x in precise])


def against_others(side: Evaluator, call: Call, opinions: Mapping[str, Sequence[np.ndarray]]) -> Inconsistent | None:
    """It takes two that agree with each other. Against one alone, nothing says who is wrong."""
    if len(opinions) < 2:
        return None
    first, second = list(opinions.values())[:2]
    shared = [
        a if a.shape == b.shape and not visibly_apart(a, b).any() else None for a, b in zip(first, second, strict=False)
    ]
    return _witness("others", side, call, shared, list(opinions))


def _inputs(side: Evaluator, call: Call) -> list[np.ndarray]:
    return [np.asarray(side.capture.tensors[name]) for name in call.inputs]


def _room(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    size = np.where(np.isfinite(expected), np.abs(real(expected)), 0.0)
    share = max(tolerances.PLAINLY_WRONG, tolerances.LOGGED * formats.unit_of([found]))
    return np.asarray(share * (size + typical_size(size)) + share**2)


def _witness(
    test: Test, side: Evaluator, call: Call, expected: Sequence[np.ndarray | None], sources: Sequence[str] = ()
) -> Inconsistent | None:
    inputs = _inputs(side, call)
    for at, (name, wanted) in enumerate(zip(call.outputs, expected, strict=False)):
        found = np.asarray(side.capture.tensors[name])
        if wanted is None or wanted.shape != found.shape or not is_float(found.dtype):
            continue
        if leaves_order_open(call) and not visibly_apart(np.sort(found, None), np.sort(wanted, None)).any():
            continue
        if not (apart := visibly_apart(found, wanted)).any():
            continue
        if len(call.outputs) > 1:  # The factors of a matrix are fixed only up to their signs.
            apart &= visibly_apart(np.abs(found), np.abs(wanted))
        if not all(np.isfinite(x).all() for x in inputs):
            # All that can go wrong with a NaN is that it gets lost. How far it spreads is not defined.
            apart &= np.isfinite(found) & (not np.isnan(found).any())
            if apart.any() and not _reads_its_nan(side, call, at):
                continue
        elif not (np.abs(wanted) < formats.largest(found.dtype.name) * tolerances.KINK).all():
            continue  # The operands lie outside the function's domain, or the result outside the dtype's range.
        reference = Bounded(real(wanted.astype(found.dtype)), _room(found, wanted))
        # Each dtype may give its own largest number, which is the same answer.
        if not apart.any() or first_apart([found], [reference]) is None:
            continue
        bound = bound_opaque(
            lambda x: tuple(side.native(call, x)), [*map(exact, inputs)], [x.dtype.name for x in inputs]
        )[at]
        if first_apart([wanted], [bound]) is not None and _is_steady(side, call, at, apart):
            return Inconsistent(test, side, call, reference, found.copy(), result=at, sources=sources)
    return None


def _reads_its_nan(side: Evaluator, call: Call, result: int) -> bool:
    """Whether a number in its place would matter. A weight that meets only padding is read by some algorithms."""
    inputs = _inputs(side, call)

    def with_number(number: float) -> np.ndarray:
        finite = [np.where(np.isfinite(x), x, np.array(number).astype(x.dtype)) for x in inputs]
        return side.native(call, finite)[result]

    return not same_values(with_number(-_FAR), with_number(_FAR))


def _is_steady(side: Evaluator, call: Call, result: int, elements: np.ndarray) -> bool:
    """Whether these elements stay when all operands are nudged, also zeros and ties, which the bound leaves alone."""
    inputs = [real(x) if is_float(x.dtype) else x for x in _inputs(side, call)]
    centre = side.native(call, inputs)[result]

    def nudged(seed: int, x: np.ndarray) -> np.ndarray:
        reach = tolerances.WELL_CONDITIONED * (np.abs(x) + (typical_size(x) or 1.0)) if is_float(x.dtype) else None
        return x if reach is None else perturbed(x, reach, seed)

    for seed in range(tolerances.PERTURBED_RUNS):
        moved = side.native(call, [*map(partial(nudged, seed), inputs)])[result]
        if moved.shape != centre.shape or visibly_apart(moved, centre)[elements].any():
            return False
    return True
