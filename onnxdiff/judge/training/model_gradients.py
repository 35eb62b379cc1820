"""Each model's own backward pass from end to end: the gap that its user sees, and whether the regions explain it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxdiff.core.mode import LOSS
from onnxdiff.core.report import Finding, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.backward import TrialBuilder, rms, seeded
from onnxdiff.judge.definitions import sentence
from onnxdiff.judge.model_pair import SIDES, ModelPair
from onnxdiff.judge.training.outcome import PhaseResult
from onnxdiff.judge.training.transfer import as_in_a
from onnxdiff.match.outputs import OutputPair
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import gap
from onnxdiff.reference.formats import is_float
from onnxdiff.sides.side import Side, both


@dataclass(frozen=True)
class ModelGradients:
    """The parameters' gradients from both models' own backward pass."""

    gradients: Mapping[SideName, Arrays] = field(default_factory=dict)
    gaps: Mapping[str, float] = field(default_factory=dict)
    """Relative to their size, by A's names."""
    failure: str | None = None


def upstream_gradients(models: ModelPair, outputs: Sequence[OutputPair]) -> dict[SideName, Arrays]:
    """By the outputs' paths: one for a loss, or else seeded numbers that keep the objective at an output's size."""
    captures = {side: models.sides[side].capture for side in SIDES}
    if LOSS in captures["b"].outputs:
        return {side: {LOSS: np.ones(c.values[c.outputs[LOSS]].shape, np.float32)} for side, c in captures.items()}
    found: dict[SideName, dict[str, np.ndarray]] = {side: {} for side in SIDES}
    for seed, pair in enumerate(pair for pair in outputs if pair.a and pair.b):
        for side, capture in captures.items():
            value = capture.values[getattr(pair, side)]
            if is_float(value.dtype) and value.size:
                path = next(path for path, name in capture.outputs.items() if name == value.name)
                found[side][path] = seeded(seed, value.shape) / np.float32(np.sqrt(value.size))
    return dict(found)


def run_whole(models: ModelPair, sides: Mapping[SideName, Side], upstream: Mapping[SideName, Arrays]) -> ModelGradients:
    try:
        a, b = both(lambda: sides["a"].gradients(upstream["a"]), lambda: sides["b"].gradients(upstream["b"]))
    except NotEvaluable as error:
        return ModelGradients(failure=str(error))
    return ModelGradients({"a": a, "b": b}, _gaps(a, as_in_a(models, b)))


def drift_by_region(models: ModelPair, whole: ModelGradients) -> dict[int, float]:
    """For each region with weights, the widest gap between their gradients."""
    found = {
        region.index: [whole.gaps[name] for call in region.a.calls for name in call.inputs if name in whole.gaps]
        for region in models.regions
    }
    return {index: max(gaps) for index, gaps in found.items() if gaps}


def judge_whole(
    models: ModelPair,
    sides: Mapping[SideName, Side],
    upstream: Mapping[SideName, Arrays],
    whole: ModelGradients,
    so_far: PhaseResult,
) -> PhaseResult:
    """For models with no finding. A hook changes a gradient without being a call, and shows only here."""
    if whole.failure is not None:
        message = f"The whole models' gradients were not compared: {whole.failure}."
        return PhaseResult(notes=[Finding("unexplained", message, phase="backward")], in_doubt=bool(so_far.unjudged))
    a, b = whole.gradients["a"], whole.gradients["b"]
    apart = widest(a, as_in_a(models, b), whole.gaps)
    if apart is None:
        return PhaseResult(in_doubt=bool(so_far.unjudged) and not (a and b))
    try:
        strays = {s: widest(whole.gradients[s], _replayed(models, sides[s], s, upstream[s])) for s in SIDES}
    except NotEvaluable:
        return PhaseResult(in_doubt=not _is_random(models) or bool(so_far.unjudged))
    if found := [(side, stray) for side, stray in strays.items() if stray and stray[1] > tolerances.UNRECORDED]:
        return PhaseResult(findings=[_stray_finding(models, *max(found, key=lambda entry: entry[1][1]))])
    if so_far.unjudged or _is_random(models):
        return PhaseResult(in_doubt=bool(so_far.unjudged))
    name, _, largest, scale = apart
    cause = "magnified rounding, or comes from the ties and kinks noted" if so_far.notes else "magnified rounding"
    message = (
        f"The whole models' gradients of {name} differ by up to {largest:.3g} at a scale of {scale:.3g}. Every "
        f"region's gradients agree on equal input, so that is {cause}."
    )
    return PhaseResult(notes=[Finding("rounding", message, phase="backward")])


def _is_random(models: ModelPair) -> bool:
    return any(call.random for side in SIDES for call in models.graphs[side].calls)


def _gaps(first: Arrays, second: Arrays) -> dict[str, float]:
    sizes = {}
    for name in sorted(first.keys() & second.keys()):
        x, y = first[name], second[name]
        with np.errstate(all="ignore"):
            sizes[name] = rms(x - y) if np.array_equal(np.isfinite(x), np.isfinite(y)) else np.inf, rms(y)
    faint = tolerances.FAINT * max((size for _, size in sizes.values()), default=0.0)
    return {name: apart and apart / (max(size, faint) or apart) for name, (apart, size) in sizes.items()}


def widest(
    first: Arrays, second: Arrays, gaps: Mapping[str, float] | None = None
) -> tuple[str, float, float, float] | None:
    """The parameter whose gradients are furthest apart, if visibly: the relative gap, the largest, and the scale."""
    ratios = _gaps(first, second) if gaps is None else gaps
    name = max(ratios, key=ratios.__getitem__, default="")
    if not name or ratios[name] <= max(tolerances.VISIBLE, tolerances.GRADIENT_SCREEN * formats.unit_of([first[name]])):
        return None
    x, y = (each[name].astype(np.float64) for each in (first, second))
    return name, ratios[name], float(gap(x, y).max()), float(np.abs(y).max())


def _replayed(models: ModelPair, live: Side, side: SideName, upstream: Arrays) -> Arrays:
    capture, builder = models.sides[side].capture, TrialBuilder()
    ends = [(capture.outputs[path], array) for path, array in upstream.items()]
    for call in models.graphs[side].calls:
        builder.call(call, call.inputs, call.outputs, {})
    for name in [*(name for call in models.graphs[side].calls for name in call.inputs), *(name for name, _ in ends)]:
        if name not in builder:
            builder.leaf(name, capture.tensors[name], wanted=capture.values[name].requires_grad)
    trial = builder.build(live.differentiate, ends)
    return {str(name): array for name, array in trial.dense(trial.run()).items()}


def _stray_finding(models: ModelPair, side: SideName, stray: tuple[str, float, float, float]) -> Finding:
    name, _, largest, scale = stray
    call = next(iter(models.graphs[side].consumers[name]), None)
    places = {side: call.place if call else None}
    message = (
        f"{models.name(side)}'s own backward pass gives {name} another gradient than its recorded calls do, by up to "
        f"{largest:.3g} at a scale of {scale:.3g}, and the two models' gradients differ."
    )
    fix = "Look for a gradient hook, or a write to a view or to a tensor's data, on this weight or after it."
    return Finding("unexplained", sentence(message), places.get("a"), places.get("b"), "backward", side, fix)
