"""The third opinion on one side's gradients: does a call's backward pass give the derivative of its forward pass?

The derivative is a central difference in float64 along a random direction, of the call's fragment if the audit trusts
it, and otherwise of the call itself. Results that lie at a kink or a tie are given no upstream gradient.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import blocks, is_float, real, rms
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.draws import seeded
from onnxdiff.core.mode import LABEL
from onnxdiff.core.program import BackwardPass, Instruction, Key, Program, without_dropout
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.emulation import EMULATIONS, Emulation, can_emulate
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.sampling import typical_size

_BENDING = ("padding_idx", "scale_grad_by_freq", "max_norm")


@dataclass(frozen=True)
class GradientAudit:
    result: Literal["clean", "kernel", "custom", "precision", "not judged"]
    """`custom`: the user wrote this backward pass, and it is not the derivative. That may be on purpose."""
    operand: str = ""
    """The role of the operand whose gradient is wrong."""
    detail: str = ""
    precision: str | None = None
    """The format whose emulation reproduces the gradient."""


def gradient_carriers(capture: Capture) -> set[str]:
    """The trained parameters, the inputs that are real numbers, and the floats computed from those."""
    found = {name for name, value in capture.values.items() if value.requires_grad}
    found |= {v for path, v in capture.inputs.items() if path != LABEL and carries_gradient(capture.tensors[v])}
    for call in capture.calls:
        if not found.isdisjoint(call.inputs):
            found.update(name for name in call.outputs if is_float(capture.values[name].dtype))
    return found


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
    try:
        with np.errstate(all="ignore"):
            return _audit(side, call, wanted)
    except NotEvaluable as error:
        return GradientAudit("not judged", detail=str(error))


def _audit(side: Evaluator, call: Call, wanted: Container[str]) -> GradientAudit:
    inputs = [np.asarray(side.capture.tensors[name]) for name in call.inputs]
    positions = [i for i, name in enumerate(call.inputs) if name in wanted and is_float(inputs[i].dtype)]
    ends = [i for i, name in enumerate(call.outputs) if is_float(side.capture.values[name].dtype)]
    ends = [i for i in ends if call.outputs[i] not in side.capture.state.values()]
    if not positions or not ends:
        return GradientAudit("clean")
    wide = [x.astype(np.float64) if is_float(x.dtype) else x for x in inputs]
    directions = {position: _direction(position, wide[position]) for position in positions}
    centre = _forward(side, call, wide)
    upstream = {end: seeded(end, centre[end].shape).astype(np.float64) for end in ends}
    slopes = {}
    is_smooth = all(np.isfinite(x).all() for x in wide if is_float(x.dtype))
    for position, direction in directions.items():
        up, down = (
            _forward(side, call, [*wide[:position], wide[position] + step * direction, *wide[position + 1 :]])
            for step in (tolerances.STEP, -tolerances.STEP)
        )
        for end in ends:
            first, second = up[end] - down[end], up[end] + down[end] - 2 * centre[end]
            smooth = np.abs(second) <= tolerances.KINK * np.abs(first) + tolerances.SATURATED * np.abs(centre[end])
            # Where the slope is zero, as in a product of two zeros, a kink still moves the result by about a step.
            flat = np.abs(second) <= tolerances.KINK * tolerances.STEP * typical_size(centre[end])
            is_smooth = is_smooth and bool((smooth | flat).all())
            upstream[end] = np.where(smooth, upstream[end], 0.0)
            slopes[position, end] = np.where(smooth, first, 0.0) / (2 * tolerances.STEP)
    each = Instruction(call, tuple(range(len(inputs))), call.outputs, without_dropout(call))
    program = Program((each,), tuple(call.outputs[end] for end in ends))
    request = BackwardPass.of(program, inputs.__getitem__, positions.__contains__, upstream.values())
    found, bounds, outcome = side.gradients(request), None, GradientAudit("clean")
    widely = cache(partial(_in_float64, side, request))
    products = call.fragment is not None and can_emulate(call.fragment)
    unit = formats.unit_of([*inputs, *(side.capture.tensors[name] for name in call.outputs)])
    size = sum(_norm(upstream[end] * centre[end]) for end in ends)
    for position, direction in directions.items():
        if (gradient := found.arrays.get(position)) is None:
            continue  # a cut is part of the definition
        expected = sum(float(np.vdot(upstream[end], slopes[position, end])) for end in ends)
        terms = gradient.astype(np.float64) * direction
        miss = abs(float(terms.sum()) - expected) - tolerances.SATURATED / tolerances.STEP * size
        role = call.roles[position] if position < len(call.roles) else "input"
        if np.isfinite(expected + size) and not np.isfinite(gradient).all() and is_smooth:
            detail = f"Its gradient has NaN or Inf; along a random direction the derivative is {expected:.7g}."
            return GradientAudit("custom" if is_custom(call) else "kernel", role, detail)
        if not np.isfinite(miss):
            raise NotEvaluable("its gradient or its derivative is NaN or infinite here")
        if miss <= tolerances.GRADIENT_SCREEN * unit * _norm(terms):
            continue
        if products and unit == formats.unit_of([]) and (emulation := _reproducing(gradient, position, widely)):
            # That excuses the gradient only if the same kernel gives the derivative in float64.
            left = abs(float(np.vdot(widely(None)[position], direction)) - expected)
            if left - tolerances.SATURATED / tolerances.STEP * size <= tolerances.GRADIENT_SCREEN * unit * _norm(terms):
                outcome = GradientAudit("precision", role, f"{emulation} reproduces the gradient.", emulation.format)
                continue
        bounds = bounds or side.bounded_gradients(request)
        if miss > tolerances.SIGMAS * _norm(bounds[position].radius * direction):
            detail = f"Along a random direction its gradient gives {terms.sum():.7g}; the derivative is {expected:.7g}."
            return GradientAudit("custom" if is_custom(call) else "kernel", role, detail)
    return outcome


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
    reach = min(float(finite.std()), 4 * usual) if finite.size > 1 and finite.std() > 0 else usual
    size = np.where(np.isfinite(x), np.minimum(np.where(x == 0, usual, np.abs(x)), reach), 0.0)
    return np.random.default_rng([1, seed]).standard_normal(x.shape) * size


def _forward(side: Evaluator, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    inputs = [np.asarray(x) for x in inputs]
    # A fragment that casts to 16 bits is a staircase with no slope. Autocast leaves a float64 replay alone.
    halved = any(side.capture.values[name].dtype in ("float16", "bfloat16") for name in call.outputs)
    if (fragment := side.fragment_for(call, inputs)) is not None and not (halved and "Cast" in fragment.op_types):
        with suppress(NotEvaluable):  # The step is lost in the rounding of a node that runs in float32.
            return [x.value for x in evaluate(fragment, [Bounded(x) for x in inputs], native=False, estimates=False)]
    results = list(side.native(call, inputs, without_dropout(call)))
    if any(is_float(result.dtype) and result.dtype != np.float64 for result in results):
        raise NotEvaluable("it has no ONNX form and does not run in float64")
    return results


def carries_gradient(array: np.ndarray) -> bool:
    """Whether a model's input is one to differentiate by. Whole numbers are a mask or ids, whatever their dtype."""
    return is_float(array.dtype) and not all((x == np.rint(x)).all() for (x,) in blocks(array))
