"""The third opinion on one side's gradients: does a call's backward pass give the derivative of its forward pass?

The derivative is a central difference in float64 along a random direction, of the call's fragment if the audit trusts
it, and otherwise of the call itself. Results that lie at a kink or a tie are given no upstream gradient.
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import blocks, is_constant, is_float, real, rms, same_values
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.draws import seeded
from onnxdiff.core.mode import LABEL
from onnxdiff.core.operations import CUTTERS, label
from onnxdiff.core.program import BackwardPass, Instruction, Key, Program, without_dropout
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation import domains
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.emulation import EMULATIONS, Emulation, can_emulate
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.sampling import typical_size

_BENDING = ("padding_idx", "scale_grad_by_freq", "max_norm", "norm_by_times", "power_iters")

Narrowing = Callable[[np.ndarray], np.ndarray]
"""Makes of a random direction one that the call owes a derivative for."""


@dataclass(frozen=True)
class GradientAudit:
    result: Literal["clean", "kernel", "custom", "precision", "not judged"]
    """`custom`: the user wrote this backward pass, and it is not the derivative. That may be on purpose."""
    operand: str = ""
    """The role of the operand whose gradient is wrong."""
    detail: str = ""
    precision: str | None = None
    """The format whose emulation reproduces the gradient."""
    missing: bool = False
    """No gradient arrives at an operand that the result depends on."""
    nonfinite: bool = False

    @property
    def fails(self) -> bool:
        return self.result in ("kernel", "custom")


def gradient_carriers(capture: Capture) -> set[str]:
    """The trained parameters, the inputs that are real numbers, and the floats computed from those."""
    found = {name for name, value in capture.values.items() if value.requires_grad}
    found |= {v for path, v in capture.inputs.items() if path != LABEL and carries_gradient(capture.tensors[v])}
    for call in capture.calls:
        if not found.isdisjoint(call.inputs) and not _cuts(capture, call):
            found.update(name for name in call.outputs if is_float(capture.values[name].dtype))
    return found


def _cuts(capture: Capture, call: Call) -> bool:
    takes, gives = (any(capture.values[x].requires_grad for x in names) for names in (call.inputs, call.outputs))
    return label(call.place.op) in CUTTERS or (takes and not gives)


def is_given(role: str) -> bool:
    """Whether a framework may take this operand as a constant: a loss's labels, or running statistics."""
    return bool(re.search(r"label|target|mean$|var(iance)?$", role))


def role_of(call: Call, position: int) -> str:
    return call.roles[position] if position < len(call.roles) else "input"


def differentiable_results(capture: Capture, call: Call) -> list[int]:
    """The positions of the floats among its results, less the running statistics."""
    floats = [i for i, name in enumerate(call.outputs) if is_float(capture.values[name].dtype)]
    return [i for i in floats if call.outputs[i] not in capture.state.values()]


def backward_pass(
    capture: Capture, call: Call, positions: Container[int], upstream: Mapping[int, np.ndarray]
) -> BackwardPass:
    """Of one call on its recorded operands. Those and the results go by their positions."""
    each = Instruction(call, tuple(range(len(call.inputs))), call.outputs, without_dropout(call))
    program = Program((each,), tuple(call.outputs[end] for end in upstream))
    return BackwardPass.of(
        program, lambda at: capture.tensors[call.inputs[at]], positions.__contains__, upstream.values()
    )


def is_custom(call: Call) -> bool:
    return call.place.op.endswith(".apply")


def bending_arguments(call: Call) -> list[str]:
    """The arguments by which a built-in call departs from the derivative on purpose, as `name=value`."""
    given = {name: call.arguments.get(name) for name in _BENDING}
    return [f"{name}={value}" for name, value in given.items() if value is not None and value is not False]


def audit_gradient(side: Evaluator, call: Call, wanted: Container[str]) -> GradientAudit:
    if not side.live:
        return GradientAudit("not judged", detail="gradients can only be taken by the framework of a live side")
    if bending := bending_arguments(call):
        return GradientAudit("not judged", detail=f"{', '.join(bending)} changes its gradient on purpose")
    values, ends = side.capture.values, differentiable_results(side.capture, call)
    positions = [at for at, name in enumerate(call.inputs) if name in wanted and is_float(values[name].dtype)]
    if not positions or not ends:
        return GradientAudit("clean")
    try:
        with np.errstate(all="ignore"):
            audit = _audit(side, call, positions, ends, {})
            return _second_look(side, call, positions, ends, audit) if audit.fails else audit
    except NotEvaluable as error:
        return GradientAudit("not judged", detail=str(error))


def _second_look(
    side: Evaluator, call: Call, positions: Sequence[int], ends: Sequence[int], alarm: GradientAudit
) -> GradientAudit:
    """The first audit moves all elements freely and reads all results. A call may promise less than that."""
    again, wide = partial(_audit, side, call, positions), _widened(side, call)
    confined = [at for at in positions if _may_be_confined(side, call, wide, at)]
    if halves := {at: half for at in confined if (half := _triangle_read(side, call, wide, at))}:
        if not all(domains.is_symmetric(wide[at]) or domains.is_triangular(wide[at]) for at in halves):
            raise NotEvaluable("it takes its operand as symmetric, which that is not")
        audit = again(ends, dict.fromkeys(halves, domains.symmetric))
        is_factor = all(same_values(half(wide[at]), wide[at]) for at, half in halves.items())
        return again(ends, halves) if audit.fails and is_factor else audit
    if logarithms := [at for at in confined if domains.is_log_probabilities(wide[at])]:
        return again(ends, {at: partial(domains.keeping_the_sum, wide[at]) for at in logarithms})
    updates_first = side.capture.values[call.outputs[0]].shape == wide[0].shape and not is_custom(call)
    if updates_first and any(x.dtype.kind == "i" and np.unique(x).size < x.size for x in wide):
        stored = {at: kept for at in positions if at and (kept := _elements_stored(side, call, wide, at))}
        if stored and not again(ends, stored).fails:
            raise NotEvaluable("it writes twice to one place, for which no gradient is defined")
    if len(ends) > 1:
        passing = [end for end in ends if _passes_gradient(side, call, positions, end)]
        if 0 < len(passing) < len(ends) and not again(passing, {}).fails:
            raise NotEvaluable("some of its results take no gradient")
    return alarm


def _may_be_confined(side: Evaluator, call: Call, inputs: Sequence[np.ndarray], position: int) -> bool:
    """Whether the call may owe this operand a derivative only within a domain.

    A causal mask reads one triangle too, and a weight that starts as the identity leaves it with the first step. So a
    call that ONNX defines for all values has no domain. The user's own has one only where the model computes the
    operand to lie in it, which cancels whatever the gradient has outside.
    """
    if not is_custom(call):
        return side.fragment_for(call, inputs) is None
    x = inputs[position]
    is_computed = side.capture.values[call.inputs[position]].kind == "result"
    may_be_chance = is_constant(x) or (domains.is_symmetric(x) and domains.is_triangular(x))
    return is_computed and not may_be_chance and any(has(x) for has in domains.DOMAINS)


def _widened(side: Evaluator, call: Call) -> list[np.ndarray]:
    inputs = [np.asarray(side.capture.tensors[name]) for name in call.inputs]
    return [x.astype(np.float64) if is_float(x.dtype) else x for x in inputs]


def _audit(
    side: Evaluator, call: Call, positions: Sequence[int], ends: Sequence[int], narrowings: Mapping[int, Narrowing]
) -> GradientAudit:
    inputs, wide = [np.asarray(side.capture.tensors[name]) for name in call.inputs], _widened(side, call)

    def drawn(position: int, seed: int) -> np.ndarray:
        return narrowings.get(position, np.asarray)(_direction(seed, wide[position]))

    directions = {position: drawn(position, position) for position in positions}
    centre = _forward(side, call, wide)
    upstream = {end: seeded(end, centre[end].shape).astype(np.float64) for end in ends}
    slopes = {}
    is_smooth = all(np.isfinite(x).all() for x in (*wide, *centre) if is_float(x.dtype))
    for position, direction in directions.items():
        for end, (first, second) in _differences(side, call, wide, centre, ends, position, direction).items():
            smooth = _is_smooth(first, second, centre[end])
            is_smooth = is_smooth and not _kinks(first, second, centre[end]).any()
            upstream[end] = np.where(smooth, upstream[end], 0.0)
            slopes[position, end] = np.where(smooth, first, 0.0) / (2 * tolerances.STEP)
    request = backward_pass(side.capture, call, positions, upstream)
    found, bounds, outcome = side.gradients(request), None, GradientAudit("clean")
    widely = cache(partial(_in_float64, side, request))
    products = call.fragment is not None and can_emulate(call.fragment)
    unit = formats.unit_of([*inputs, *(side.capture.tensors[name] for name in call.outputs)])
    size = sum(_norm(upstream[end] * centre[end]) for end in ends)
    for position, direction in directions.items():
        missing, role = position not in found.arrays, role_of(call, position)
        if missing and (found.cuts or is_custom(call)):
            continue  # A cut is part of the definition.
        gradient = np.zeros_like(inputs[position]) if missing else found.arrays[position]
        expected = sum(float(np.vdot(upstream[end], slopes[position, end])) for end in ends)
        terms = gradient.astype(np.float64) * direction
        miss = abs(float(terms.sum()) - expected) - tolerances.SATURATED / tolerances.STEP * size
        slope = partial(_slope, side, call, wide, position, upstream)
        # What overflows the call's own dtype is rightly infinite.
        in_range = abs(expected) + size < formats.largest(gradient.dtype.name) * tolerances.KINK
        if in_range and not np.isfinite(gradient).all() and is_smooth:
            _require_derivative(slope, direction, drawn(position, position + len(wide)), abs(expected))
            detail = f"Its gradient has NaN or Inf; along a random direction the derivative is {expected:.7g}."
            return GradientAudit("custom" if is_custom(call) else "kernel", role, detail, nonfinite=True)
        if not np.isfinite(miss):
            raise NotEvaluable("its gradient or its derivative is NaN or infinite here")
        # A kernel may keep exp(-100) from reaching zero.
        least = tolerances.CANCELLED**2 * _norm(direction) if not expected else 0.0
        if miss <= tolerances.GRADIENT_SCREEN * unit * _norm(terms) + least:
            continue
        if missing and (is_given(role) or (position and not side.capture.values[call.inputs[position]].requires_grad)):
            outcome = replace(outcome, missing=True)
            continue
        if (
            products
            and not missing
            and unit == formats.unit_of([])
            and (emulation := _reproducing(gradient, position, widely))
        ):
            # That excuses the gradient only if the same kernel gives the derivative in float64.
            left = abs(float(np.vdot(widely(None)[position], direction)) - expected)
            if left - tolerances.SATURATED / tolerances.STEP * size <= tolerances.GRADIENT_SCREEN * unit * _norm(terms):
                outcome = GradientAudit("precision", role, f"{emulation} reproduces the gradient.", emulation.format)
                continue
        bounds = bounds or side.bounded_gradients(request)
        if not miss > tolerances.SIGMAS * _norm(bounds[position].radius * direction):
            continue
        other = drawn(position, position + len(wide))
        _require_derivative(slope, direction, other, miss)
        # Of many results at a kink, a few look smooth along one direction by chance.
        for end, (first, second) in _differences(side, call, wide, centre, ends, position, other).items():
            bends = np.where(_kinks(first, second, centre[end]), upstream[end] * second, 0.0)
            if tolerances.SIGMAS * _norm(bends) > miss * tolerances.STEP:
                raise NotEvaluable("it has no derivative on these values")
        given = "no gradient arrives" if missing else f"its gradient gives {terms.sum():.7g}"
        detail = f"Along a random direction {given}; the derivative is {expected:.7g}."
        return GradientAudit("custom" if is_custom(call) else "kernel", role, detail, missing=missing)
    return outcome


def _differences(
    side: Evaluator,
    call: Call,
    inputs: Sequence[np.ndarray],
    centre: Sequence[np.ndarray],
    ends: Sequence[int],
    position: int,
    direction: np.ndarray,
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The first and the second central difference of each result."""
    up, down = (_moved(side, call, inputs, position, x * direction) for x in (tolerances.STEP, -tolerances.STEP))
    if any(each[end].shape != centre[end].shape for each in (up, down) for end in ends):
        raise NotEvaluable("the size of its result follows the values")
    return {end: (up[end] - down[end], up[end] + down[end] - 2 * centre[end]) for end in ends}


def _is_smooth(first: np.ndarray, second: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(second) <= tolerances.KINK * np.abs(first) + tolerances.SATURATED * np.abs(centre))


def _kinks(first: np.ndarray, second: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Where the slope is zero, as in a product of two zeros, a kink still moves the result by about a step."""
    rough = ~_is_smooth(first, second, centre)
    if not rough.any():
        return rough
    return np.asarray(rough & ~(np.abs(second) <= tolerances.KINK * tolerances.STEP * typical_size(centre)))


def _moved(
    side: Evaluator, call: Call, inputs: Sequence[np.ndarray], position: int, offset: np.ndarray
) -> list[np.ndarray]:
    return _forward(side, call, [*inputs[:position], inputs[position] + offset, *inputs[position + 1 :]])


def _slope(
    side: Evaluator,
    call: Call,
    inputs: Sequence[np.ndarray],
    position: int,
    upstream: Mapping[int, np.ndarray],
    direction: np.ndarray,
    step: float = tolerances.STEP,
) -> float:
    up, down = (_moved(side, call, inputs, position, each * direction) for each in (step, -step))
    if any(each[end].shape != upstream[end].shape for each in (up, down) for end in upstream):
        raise NotEvaluable("the size of its result follows the values")
    return sum(float(np.where(x == 0, 0.0, x * (up[end] - down[end])).sum()) for end, x in upstream.items()) / (
        2 * step
    )


def _require_derivative(slope: Callable[..., float], first: np.ndarray, second: np.ndarray, miss: float) -> None:
    """A derivative is linear in the direction, and the same over a longer step.

    The second difference cannot see a jump or a tie that is symmetric, as of `sign` at zero or a median of equal
    numbers. Nor can it see a float64 kernel that rounds to float32 inside.
    """
    own, other = slope(first), slope(second)
    # A median of equal numbers is linear between two directions that happen to pick the same one.
    uneven = np.abs([slope(first + x * second) - own - x * other for x in (0.5, -0.5, 2, -2)]).max()
    unsteady = slope(first, tolerances.LONGER_STEP) - own
    room = min(miss, abs(own) + tolerances.STEP * miss)
    if not (uneven <= tolerances.KINK * miss and abs(unsteady) * tolerances.FIX_GAIN <= room):
        raise NotEvaluable("it has no derivative on these values")


def _triangle_read(side: Evaluator, call: Call, inputs: Sequence[np.ndarray], position: int) -> Narrowing | None:
    """If it reads only one, as `cholesky` does of a symmetric matrix, and `cholesky_solve` of a factor."""
    x = inputs[position]
    if not domains.is_square(x):
        return None
    centre, offset = _forward(side, call, inputs), tolerances.STEP * _direction(position, x)
    halves = (_moved(side, call, inputs, position, half) for half in (np.triu(offset, 1), np.tril(offset, -1)))
    upper, lower = (not all(map(same_values, moved, centre)) for moved in halves)
    if upper == lower:
        return None
    return np.triu if upper else np.tril


def _elements_stored(side: Evaluator, call: Call, inputs: Sequence[np.ndarray], position: int) -> Narrowing | None:
    """If it copies some of the operand's elements into its result, and not all."""
    offset = tolerances.NUDGE * _direction(position, inputs[position])
    kept = np.isin(inputs[position] + offset, _moved(side, call, inputs, position, offset)[0])
    return partial(np.multiply, kept) if kept.any() and not kept.all() else None


def _passes_gradient(side: Evaluator, call: Call, positions: Sequence[int], end: int) -> bool:
    upstream = {end: seeded(end, side.capture.values[call.outputs[end]].shape)}
    return bool(side.gradients(backward_pass(side.capture, call, positions, upstream)).arrays)


def _in_float64(side: Evaluator, request: BackwardPass, emulation: Emulation | None) -> Mapping[Key, np.ndarray]:
    """The gradients in float64, for which no device has a narrower format, from operands narrowed beforehand."""
    narrow = emulation.round if emulation else real
    return side.dense_gradients(request.on([narrow(x) if is_float(x.dtype) else x for x in request.arrays]))


def _reproducing(
    gradient: np.ndarray, key: Key, widely: Callable[[Emulation | None], Mapping[Key, np.ndarray]]
) -> Emulation | None:
    with suppress(NotEvaluable):
        error = rms(gradient - widely(None)[key])
        if error > tolerances.MOST_GRADIENT_SCREEN * formats.unit_of([]) * rms(gradient):
            gain = tolerances.GRADIENT_EMULATION_GAIN
            return next((each for each in EMULATIONS if gain * rms(gradient - widely(each)[key]) <= error), None)
    return None


def _norm(array: np.ndarray) -> float:
    return rms(array) * float(np.sqrt(array.size))


def _direction(seed: int, x: np.ndarray) -> np.ndarray:
    """Each element moves by its own size, but no more than the values' spread, which a normalisation divides by."""
    finite = x[np.isfinite(x)]
    usual = typical_size(x) or 1.0
    spread = float(finite.std()) if finite.size > 1 else 0.0
    reach = min(spread, 4 * usual) if spread > 0 else usual
    size = np.where(np.isfinite(x), np.minimum(np.where(x == 0, usual, np.abs(x)), reach), 0.0)
    return np.asarray(np.random.default_rng([1, seed]).standard_normal(x.shape) * size)


def _forward(side: Evaluator, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    inputs = [np.asarray(x) for x in inputs]
    # A fragment that casts to fewer bits is a staircase with no slope. Autocast leaves a float64 replay alone.
    # paddle2onnx writes some float64 calls in float32.
    values = side.capture.values
    narrows = any(values[name].dtype in ("float16", "bfloat16") for name in call.outputs)
    narrows |= any(values[name].dtype == "float64" for name in call.inputs)
    if (fragment := side.fragment_for(call, inputs)) is not None and not (narrows and "Cast" in fragment.op_types):
        with suppress(NotEvaluable):  # The step is lost in the rounding of a node that runs in float32.
            return [x.value for x in evaluate(fragment, [Bounded(x) for x in inputs], native=False, estimates=False)]
    results = list(side.native(call, inputs, without_dropout(call)))
    if any(is_float(result.dtype) and result.dtype != np.float64 for result in results):
        raise NotEvaluable("it has no ONNX form and does not run in float64")
    return results


def carries_gradient(array: np.ndarray) -> bool:
    """Whether a model's input is one to differentiate by. Whole numbers are a mask or ids, whatever their dtype."""
    return is_float(array.dtype) and not all((x == np.rint(x)).all() for (x,) in blocks(array))
