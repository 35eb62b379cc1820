"""Run each model's own backward pass from end to end, and check that the recorded calls account for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxdiff.core.arrays import gap, rms
from onnxdiff.core.graph import Graph, calls_behind
from onnxdiff.core.mode import LOSS, READ
from onnxdiff.core.operations import short_name
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.core.report import SIDES, Finding, SideName, finding_at
from onnxdiff.core.result import MODEL_GRADIENTS, Result, doubted, observed
from onnxdiff.core.text import sentence
from onnxdiff.errors import Crashed, NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.random_inputs import seeded, upstream_gradients
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.training.transfer import as_in_a
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import both


@dataclass(frozen=True)
class ModelGradients:
    """The parameters' gradients from both models' own backward pass."""

    gradients: Mapping[SideName, Arrays] = field(default_factory=dict)
    gaps: Mapping[str, float] = field(default_factory=dict)
    """Relative to their size, by A's names."""
    failures: Mapping[SideName, NotEvaluable] = field(default_factory=dict)

    @property
    def are_apart(self) -> bool:
        return any(size > tolerances.VISIBLE for size in self.gaps.values())


def paired_upstream(models: ModelPair) -> dict[SideName, Arrays]:
    """The same upstream gradients for both sides, each by its own paths."""
    found: dict[SideName, Arrays] = {}
    for side in SIDES:
        capture = models.sides[side].capture
        paths = {value: path for path, value in reversed(list(capture.outputs.items()))}
        shared = [
            paths[getattr(pair, side)]
            for pair in models.outputs
            if pair.a and pair.b and not pair.path.startswith(READ)
        ]
        found[side] = upstream_gradients(capture, [LOSS] if LOSS in capture.outputs else shared)
    return found


def model_gradients(models: ModelPair, run: Callable[[SideName], Arrays]) -> ModelGradients:
    """`run` makes one side's pass."""

    def of(side: SideName) -> Arrays | NotEvaluable:
        try:
            return run(side)
        except NotEvaluable as error:
            return error

    a, b = both(lambda: of("a"), lambda: of("b"))
    if isinstance(a, NotEvaluable) or isinstance(b, NotEvaluable):
        return ModelGradients(
            failures={s: x for s, x in zip(SIDES, (a, b), strict=True) if isinstance(x, NotEvaluable)}
        )
    return ModelGradients({"a": a, "b": b}, _gaps(a, as_in_a(models, b)))


def drift_by_region(models: ModelPair, whole: ModelGradients) -> dict[int, float]:
    """For each region with weights, the widest gap between their gradients."""
    found = {
        region.index: [whole.gaps[name] for call in region.a.calls for name in call.inputs if name in whole.gaps]
        for region in models.regions
    }
    return {index: max(gaps) for index, gaps in found.items() if gaps}


def gradient_doubt(models: ModelPair, whole: ModelGradients, regions: Result) -> str | None:
    """The whole models' gradients speak for a region that was not judged only if one of them came through it."""
    covered = _behind_a_gradient(models, whole) if regions.unjudged and regions.errors["gradient excess"] else set()
    return next((reason for index, reason in regions.unjudged.items() if index not in covered), None)


def confirmed_regions(models: ModelPair, whole: ModelGradients) -> set[int] | None:
    """Those whose gap would show in the whole models' gradients, which agree. None if those are far apart."""
    if not whole.gaps or not all(size < tolerances.BEYOND_PRECISION for size in whole.gaps.values()):
        return None
    # A gradient of zero, as behind a zero gain, would show nothing.
    telling = not whole.are_apart and all(whole.gradients["a"][x].any() for x in whole.gaps)
    return _behind_a_gradient(models, whole) if telling else set()


def _behind_a_gradient(models: ModelPair, whole: ModelGradients) -> set[int]:
    covered, flowing = set[int](), {name for name in whole.gaps if whole.gradients["a"][name].any()}
    for region in models.regions:
        if not (covered.isdisjoint(region.sources) and flowing.isdisjoint(region.a.program.leaves)):
            covered.add(region.index)
    return covered


def judge_model_gradients(
    models: ModelPair, upstream: Mapping[SideName, Arrays], whole: ModelGradients, so_far: Result, selection: Selection
) -> Result:
    """A hook changes a gradient without being a call, and shows only here."""
    unjudged = next((region.reason for region in so_far.regions if region.result == "not judged"), None)
    for side, error in whole.failures.items():
        if isinstance(error, Crashed) and len(whole.failures) == 1:
            return observed(
                MODEL_GRADIENTS, [crash_finding(models.sides[side], side, models.name(side), error)], str(error)
            )
        message = f"The whole models' gradients were not compared: {error}."
        return doubted(MODEL_GRADIENTS, Finding("unexplained", message, phase="backward"))
    a, b = whole.gradients["a"], whole.gradients["b"]
    apart = widest(a, as_in_a(models, b), whole.gaps)
    if apart is None:
        return observed(MODEL_GRADIENTS, doubt=None if a and b else unjudged)
    explained = so_far.findings or any(region.result == "ignored" for region in so_far.regions)

    def unrecorded(side: SideName) -> list[Finding]:
        if apart[1] <= tolerances.UNRECORDED / 2:  # Then neither is far enough from its recorded calls for a finding.
            return []
        own = whole.gradients[side]
        return unrecorded_gradient(models.sides[side], side, models.name(side), own, upstream[side], selection)

    try:
        found = [finding for each in both(lambda: unrecorded("a"), lambda: unrecorded("b")) for finding in each]
    except NotEvaluable as error:
        return observed(MODEL_GRADIENTS, doubt=str(error))
    if explained and len(found) == len(SIDES):
        return observed(MODEL_GRADIENTS, doubt="both models change a gradient outside their calls, as a hook does")
    if found or explained or unjudged or _is_random(models):
        return observed(MODEL_GRADIENTS, found[:1], unjudged)
    name, _, largest, scale = apart
    message = (
        f"The whole models' gradients of {name} differ by up to {largest:.3g} at a scale of {scale:.3g}. Every "
        "region's gradients agree on equal input, so that is magnified rounding."
    )
    return observed(MODEL_GRADIENTS) + Result(notes=(Finding("rounding", message, phase="backward"),))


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


def unrecorded_gradient(
    side: Evaluator, name: SideName, owner: str, own: Arrays, upstream: Arrays, selection: Selection
) -> list[Finding]:
    """A finding if the model's `own` gradients are not those that its recorded calls give."""
    capture = side.capture
    graph = Graph(capture, (capture.outputs[path] for path in upstream))
    program = Program.of(graph.calls, graph.outputs)
    request = BackwardPass.of(
        program, capture.tensors.__getitem__, lambda x: capture.values[x].requires_grad, upstream.values()
    )
    places = {key: calls[0].place for key in own if (calls := graph.consumers[key])}
    recorded = {str(key): array for key, array in side.dense_gradients(request).items()}
    apart = widest({key: own[key] for key in places if not selection.leaves_out_place(places[key])}, recorded)
    if apart is None or apart[1] <= tolerances.UNRECORDED:
        return []
    parameter, _, largest, scale = apart
    return [
        finding_at(
            name,
            places[parameter],
            "unexplained",
            sentence(f"{owner}'s own backward pass gives {parameter} another gradient than its recorded calls do."),
            phase="backward",
            fix="Look for a gradient hook, a custom backward, or a write to a view or to a tensor's data, on this "
            "weight or after it. If it is meant, accept this finding.",
            evidence=f"They differ by up to {largest:.3g}, at a scale of {scale:.3g}.",
        )
    ]


def crash_finding(side: Evaluator, name: SideName, owner: str, crash: Crashed) -> Finding:
    """At the call whose backward pass crashes alone, when the same operands take a gradient as in the model."""
    capture, culprit = side.capture, None
    for call in reversed(calls_behind(capture, capture.outputs.values())):
        ends = [value for value in call.outputs if capture.values[value].requires_grad]
        upstream = (seeded(0, capture.values[value].shape) for value in ends)
        request = BackwardPass.of(
            Program.of([call], ends), capture.tensors.__getitem__, lambda x: capture.values[x].requires_grad, upstream
        )
        try:
            if ends and request.wanted:
                side.gradients(request)
        except NotEvaluable as error:
            if isinstance(error, Crashed):
                culprit = call
                break
    where = f" in {short_name(culprit.place.op)}" if culprit else ""
    return finding_at(
        name,
        culprit.place if culprit else None,
        "kernel",
        sentence(f"{owner}'s backward pass crashes{where}, so this model cannot be trained."),
        phase="backward",
        fix="Write that call out in simpler ones, and report the bug to the framework.",
        evidence=f"{sentence(str(crash))}.",
    )
