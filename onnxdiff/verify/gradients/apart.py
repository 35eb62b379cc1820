"""Judge two loops' stored gradients that were taken at other values, as under other dropout masks.

They cannot be compared with each other. But where the calls agree on equal input, the two sides take the same
gradient if both take one loss, cut the gradient at the same places, and pass back the derivatives of their own calls.
"""

import zlib

import numpy as np

from onnxdiff.core.arrays import is_float, real, rms
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.draws import seeded
from onnxdiff.core.program import is_plain_dropout
from onnxdiff.core.report import SIDES
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.verify.gradients.comparison import gradient_limit
from onnxdiff.verify.gradients.scales import ends_of, same_loss
from onnxdiff.verify.model_pair import ModelPair


def doubt_apart(models: ModelPair) -> str | None:
    """Why the two sides cannot be shown to take the same gradient. None if they can."""
    captures = {side: models.sides[side].capture for side in SIDES}
    limit = max(
        tolerances.UNRECORDED, gradient_limit(x for side in SIDES for x in (captures[side].gradients or {}).values())
    )
    factor = same_loss(captures["a"], captures["b"])
    if factor is None or abs(factor - 1) > limit:
        return "they were taken at other values, and the losses are not one squared error or cross entropy"
    for region in models.regions:
        a, b = (any(_cuts(captures[side], call) for call in region.subgraph(side).calls) for side in SIDES)
        if a != b:
            return "they were taken at other values, and only one side cuts the gradient at some call"
    for side in SIDES:
        if name := _first_not_derived(models.sides[side], limit):
            return f"they were taken at other values, and side {side}'s gradient of {name} is not what its calls give"
    return None


def _cuts(capture: Capture, call: Call) -> bool:
    before, after = (any(capture.values[x].requires_grad for x in names) for names in (call.inputs, call.outputs))
    return before and not after and any(is_float(capture.values[name].dtype) for name in call.outputs)


def _first_not_derived(side: Evaluator, limit: float) -> str | None:
    """Each value is moved in one direction. Its gradient must foretell what that does to its readers' results."""
    capture, held, ends = side.capture, side.capture.gradients or {}, ends_of(side.capture)
    readers: dict[str, list[Call]] = {}
    for call in capture.calls:
        for name in set(call.inputs) if any(x in held for x in call.outputs) else ():
            readers.setdefault(name, []).append(call)
    floor = tolerances.FAINT * max((rms(held[x]) for x in held if capture.values[x].kind == "parameter"), default=0.0)
    for name, value in capture.values.items():
        if name in ends or not (name in held or (name in readers and value.requires_grad)):
            continue
        gradient = real(held[name]) if name in held else np.zeros(value.shape)
        # Along the gradient a wrong factor shows for certain, and the noise shows what is missing.
        direction = seeded(zlib.crc32(name.encode()), value.shape) + gradient / (rms(gradient) or 1.0)
        if value.kind != "parameter":
            direction = direction * (_own(capture, name) != 0)  # Zeros lie at kinks, and hide a dropout's mask.
        expected = sum(_response(side, call, name, direction) for call in readers.get(name, ()))
        size = max(rms(gradient), floor if value.kind == "parameter" else 0.0) * np.sqrt(value.size)
        if not abs(float(np.vdot(gradient, direction)) - expected) <= limit * size:
            return name if value.kind == "parameter" else "a value"
    return None


def _response(side: Evaluator, call: Call, name: str, direction: np.ndarray) -> float:
    """The derivative, along this direction of one operand, of the call's results times their gradients."""
    capture, held = side.capture, side.capture.gradients or {}
    value = real(_own(capture, name))
    if is_plain_dropout(call) and "alpha" not in call.place.op.lower():
        changes = [real(capture.tensors[call.outputs[0]]) / np.where(value == 0, 1, value) * direction]
    elif call.fragment and side.trusts(call):
        step = tolerances.SHORT_STEP * (rms(value) or 1.0)
        operands = {each: Bounded(_own(capture, each)).widened() for each in call.inputs}
        ends = []
        for sign in (1, -1):
            operands[name] = Bounded(np.asarray(value + sign * step * direction))
            ends.append(evaluate(call.fragment, [operands[each] for each in call.inputs], native=False))
        with np.errstate(invalid="ignore"):
            # A masked score stays at minus infinity.
            changes = [
                np.where(x.value == y.value, 0, real(x.value) - real(y.value)) / (2 * step)
                for x, y in zip(*ends, strict=True)
            ]
    else:
        raise NotEvaluable(f"they were taken at other values, and {call.place.op} cannot be run again")
    return sum(
        float(np.vdot(real(held[x]), change)) for x, change in zip(call.outputs, changes, strict=True) if x in held
    )


def _own(capture: Capture, name: str) -> np.ndarray:
    return capture.replaced[name] if name in capture.replaced else capture.tensors[name]
