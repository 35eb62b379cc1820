"""Judge what the optimizer is given: the ranks' and the accumulated calls' gradients, summed and scaled.

A loop may divide the loss, or the gradients, or both. So the joined gradients are first scaled to the other run's, by
what the outputs were given, and judged as any are. What is left is the factor from those to the optimizer's.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from onnxdiff.core.arrays import real, relative_gap, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Observable
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, SideName, finding_at, opposite
from onnxdiff.core.result import Result, doubted, observed
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.ranks.parts import Part, ranks_of
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference import formats, tolerances

REDUCTION = Observable("gradient", "the gradients that the optimizer is given")
_INCOMPLETE = "a run lacks them, or some of the calls that it accumulates"


class _Applied(NamedTuple):
    factor: float
    """From the backward pass's gradients to the optimizer's."""
    misfit: float
    weight: str
    """That which the factor fits worst."""
    place: Place


def scaled_like(part: Part, other: Capture, scratch: Path) -> Part:
    a, b = part.capture.gradients or {}, other.gradients or {}
    pairs = [(a[x.a], b[x.b]) for x in pair_outputs(part.capture, other) if x.a and x.b and x.a in a and x.b in b]
    factor = _factor([(x, y) for x, y in pairs if x.shape == y.shape])
    if not factor or abs(factor - 1) < tolerances.LAST_BITS:
        return part
    store = TensorWriter(scratch / f"{uuid4().hex}.tensors")
    for name, array in a.items():
        store.add(name, np.asarray(array * factor, array.dtype))
    return replace(part.changed(gradients=store.tensors), scale=factor)


def judge_reduction(parts: Mapping[SideName, Part]) -> Result:
    """For two joined runs whose gradients agree."""
    applied = {side: found for side, part in parts.items() if (found := _applied(part.capture))}
    if len(applied) < 2:
        return _doubt(_INCOMPLETE)
    limit = max(_limit(part.capture) for part in parts.values())
    for side, own in applied.items():
        if own.misfit > tolerances.BEYOND_PRECISION and applied[opposite(side)].misfit <= limit:
            message = (
                f"On {ranks_of([parts[side]])} the optimizer's gradient of {own.weight} is not the sum over all ranks "
                "and calls, scaled as the others are. In the other run it is."
            )
            fix = "Reduce and clip every gradient once, in the same way, and clear it after each step."
            return observed(REDUCTION, [finding_at(side, own.place, "definition", message, phase="backward", fix=fix)])
    if any(own.misfit > limit or not own.factor for own in applied.values()):
        return _doubt("they are no multiple of the backward pass's, as after clipping by value")
    a, b = applied["a"], applied["b"]
    if abs(a.factor / b.factor - 1) <= limit:
        return observed(REDUCTION)
    for side, own in applied.items():
        ratio = own.factor / applied[opposite(side)].factor
        if cause := _cause(parts[side], own.factor, ratio, limit):
            given = f"On {ranks_of([parts[side]])} the optimizer is given {ratio:.3g} times the other run's gradients."
            finding = finding_at(side, own.place, "definition", f"{cause[0]} {given}", phase="backward", fix=cause[1])
            return observed(REDUCTION, [finding])
    message = (
        f"The optimizer of side a, on {ranks_of([parts['a']])}, is given {a.factor / b.factor:.3g} times the gradients "
        f"of side b, on {ranks_of([parts['b']])}."
    )
    fix = "Scale the loss, reduce the gradients and clip them alike in both runs."
    return observed(REDUCTION, [Finding("definition", message, a.place, b.place, "backward", fix=fix)])


def judge_reduction_alone(part: Part) -> Result:
    """Against a model with no loop of its own.

    The optimizer should get the gradient of the loss that the model returns. One outside it is taken to be a mean.
    """
    if (own := _applied(part.capture)) is None:
        return _doubt(_INCOMPLETE)
    held = part.capture.gradients or {}
    losses = [held[name] for name in part.capture.outputs.values() if name in held and held[name].size == 1]
    weight = float(real(losses[0]).item()) if len(losses) == 1 else part.scale * part.replicas
    if max(own.misfit, abs(own.factor * weight - 1)) > _limit(part.capture):
        what = "the gradients of the whole batch's loss" if len(losses) == 1 else "the mean over the ranks"
        return _doubt(f"they are not {what}. Record the other model's loop too, to see whether that is meant")
    message = "What the loop does outside the model was not compared. Record the other model's loop to compare it."
    return observed(REDUCTION) + Result(notes=(Finding("unexplained", message, phase="step"),))


def _cause(part: Part, factor: float, ratio: float, limit: float) -> tuple[str, str] | None:
    def near(x: float, y: float) -> bool:
        return abs(x / y - 1) <= limit

    replicas, calls = part.replicas, part.capture.update.calls if part.capture.update else 1
    of_mean = factor * part.scale * replicas
    if near(ratio, replicas) and near(of_mean, replicas):
        return "The gradients are summed over the ranks where they should be averaged.", f"Divide them by {replicas}."
    if near(ratio, 1 / replicas) and near(of_mean, 1 / replicas):
        return "The gradients are divided by the number of ranks once too often.", "Leave one division out."
    if near(ratio, calls) and near(of_mean, 1):
        return "The accumulated calls are summed where they should be averaged.", f"Divide each loss by {calls}."
    return None


def _doubt(why: str) -> Result:
    message = f"The gradients that the optimizer is given were not judged: {why}."
    return doubted(REDUCTION, Finding("unexplained", message, phase="backward"))


def _limit(capture: Capture) -> float:
    unit = formats.unit_of(list((capture.gradients or {}).values()))
    return max(tolerances.UNRECORDED, tolerances.ARITHMETIC * unit)


def _factor(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """That which brings each first array nearest to its second."""
    size = sum(float(np.vdot(real(x), real(x))) for x, _ in pairs)
    return sum(float(np.vdot(real(x), real(y))) for x, y in pairs) / size if 0 < size < np.inf else 0.0


def _applied(capture: Capture) -> _Applied | None:
    if not ((update := capture.update) and (held := capture.gradients) and (given := update.gradients)):
        return None
    names = [x for x, value in capture.values.items() if value.kind == "parameter" and (x in held or x in given)]
    zeros = {name: np.broadcast_to(0.0, capture.values[name].shape) for name in names}
    pairs = {name: (held.get(name, zero), given.get(name, zero)) for name, zero in zeros.items()}
    factor, floor = _factor(list(pairs.values())), tolerances.FAINT * max(rms(x) for x in given.values())
    misfits = {name: relative_gap(factor * real(x), real(y), floor) for name, (x, y) in pairs.items()}
    worst = max(misfits, key=misfits.__getitem__)
    return _Applied(factor, misfits[worst], worst, update.reduction or update.place)
