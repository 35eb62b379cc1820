"""Bounds for a computation that can only be run, not read."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxdiff.core.arrays import gap, is_float, rounds
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.arithmetic import Arithmetic
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.sampling import is_flat, typical_size

Function = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, ...]]


def bound_opaque(run: Function, inputs: Sequence[Bounded], dtypes: Sequence[str]) -> tuple[Bounded, ...]:
    """What `run` gives on the inputs in these dtypes, and how far another honest implementation may be from it.

    The bound adds three things: the response to inputs moved within their error and a few ULPs, a few ULPs of the
    result, and the gap to a float64 run as far as rounding can explain it. Raises `NotEvaluable` if `run` does.
    """
    with np.errstate(all="ignore"):
        arrays = [np.asarray(x.value).astype(dtype, copy=False) for x, dtype in zip(inputs, dtypes, strict=True)]
        results = [np.array(result) for result in run(arrays)]
        values = [_wide(result) for result in results]
        narrow = any(_rounds(array) and array.dtype != _wide(array).dtype for array in arrays)
        wide = [_wide(array) for array in arrays]
        precise = _attempt(run, wide, values) if narrow else ()
        # In float64 the response is the function's own. In float32, an unstable kernel would widen its own bound.
        starts, centres = (wide, precise) if precise else (arrays, results)
        responses = [np.zeros(value.shape) for value in values]
        for moved in _perturbations(starts, [_reach(x, array) for x, array in zip(inputs, arrays, strict=True)]):
            for index, other in enumerate(_attempt(run, moved, values)):
                responses[index] = np.maximum(responses[index], gap(_wide(other), _wide(centres[index])))
        unknown = any(x.error is not None and np.isinf(x.error).any() for x in inputs)
        return tuple(
            Bounded(value, np.full(value.shape, np.inf))
            if unknown
            else _bounded(results[index], responses[index], precise[index] if precise else None, arrays)
            for index, value in enumerate(values)
        )


def _rounds(array: np.ndarray) -> bool:
    return rounds(array.dtype)


def _wide(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return (
        array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False) if _rounds(array) else array
    )


def _attempt(run: Function, arrays: Sequence[np.ndarray], like: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    try:
        results = tuple(np.array(result) for result in run(arrays))
    except NotEvaluable:
        return ()
    return results if [np.shape(result) for result in results] == [value.shape for value in like] else ()


def _reach(x: Bounded, array: np.ndarray) -> np.ndarray | None:
    """How far to move each element. Numbers like 2 or 0.5 may be counts or ties, and get no ULPs."""
    if not _rounds(array):
        return np.ceil(np.minimum(x.error, 1.0)) if x.error is not None and x.error.any() else None
    dtype = array.real.dtype.name if array.dtype.kind == "c" else array.dtype.name
    size = np.abs(_wide(array))
    ulps = np.where(formats.is_short(size, dtype), 0.0, Arithmetic(dtype, True).units(tolerances.PERTURBATION) * size)
    reach = x.radius + ulps
    reach = np.where(np.isfinite(reach), reach, 0.0)
    return reach if reach.any() else None


def _perturbations(arrays: Sequence[np.ndarray], reaches: Sequence[np.ndarray | None]) -> Iterator[list[np.ndarray]]:
    """All elements up, all down, and then at random: a sum responds most to the first, a difference to the last."""
    if all(reach is None for reach in reaches):
        return
    random = np.random.default_rng(0)
    for sign in [1, -1] + [0] * tolerances.PERTURBED_RUNS:
        yield [
            array
            if reach is None
            else _moved(array, reach * (sign or random.integers(2, size=array.shape, dtype=np.int8) * 2 - 1))
            for array, reach in zip(arrays, reaches, strict=True)
        ]


def _moved(array: np.ndarray, offset: np.ndarray) -> np.ndarray:
    if array.dtype == np.bool_:
        return np.asarray(array + offset > 0)
    if array.dtype.kind == "c":  # Or else the imaginary part would seem to be exact.
        offset = offset * np.sqrt(1j)
    return np.asarray(_wide(array) + (offset if _rounds(array) else offset.astype(np.int64))).astype(array.dtype)


def _bounded(
    result: np.ndarray, response: np.ndarray, precise: np.ndarray | None, inputs: Sequence[np.ndarray]
) -> Bounded:
    value = _wide(result)
    if not _rounds(result) or not result.size:
        return Bounded(value, response if response.any() else None)
    arithmetic = Arithmetic(result.real.dtype.name if result.dtype.kind == "c" else result.dtype.name, native=True)
    floats = [array for array in inputs if _rounds(array)]
    size = np.abs(value) + typical_size(value)
    most = max((array.size for array in floats), default=1)
    terms = max(most / value.size, 1.0)
    # A few random replays can all leave one element nearly alone, so none counts as calmer than the usual one.
    response = np.maximum(
        response, min(typical_size(response), arithmetic.units(tolerances.OPAQUE) * typical_size(value))
    )
    own = arithmetic.units(tolerances.OPAQUE + tolerances.RANDOM_WALK * np.sqrt(terms)) * size
    drift = tolerances.DRIFT * terms * arithmetic.sum_unit * size
    if precise is not None and precise.dtype == value.dtype:
        inner = max([1.0, *map(typical_size, floats)])
        explicable = drift + arithmetic.units(tolerances.OPAQUE) * inner + arithmetic.units(np.sqrt(most)) * size
        own = own + np.minimum(tolerances.MEASURED * gap(precise, value), explicable)
    elif any(is_flat(_wide(array), terms * arithmetic.sum_unit) for array in floats):
        own = own + drift
    return arithmetic.result(value, own, tolerances.RESPONSE * response)


def estimated_bound(result: np.ndarray, operands: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The bound of an opaque call, less the part that replays measure: an unsteady call would widen its own bound."""
    if not (is_float(result.dtype) or result.dtype.kind == "c") or not result.size:
        return np.zeros(result.shape)
    arithmetic = Arithmetic(result.real.dtype.name, native=True)
    floats = [operand for operand in operands if is_float(operand.dtype)]
    terms = max([1.0, *(operand.size / result.size for operand in floats)])
    relative = arithmetic.units(tolerances.OPAQUE + tolerances.RANDOM_WALK * np.sqrt(terms))
    if any(is_flat(operand, terms * arithmetic.sum_unit) for operand in floats):
        relative += tolerances.DRIFT * terms * arithmetic.sum_unit
    size = np.abs(result).astype(np.float64)
    size = np.where(np.isfinite(size), size, 0.0)
    return np.asarray(relative * (size + typical_size(size)) + formats.underflow(arithmetic.dtype) * (size > 0))
