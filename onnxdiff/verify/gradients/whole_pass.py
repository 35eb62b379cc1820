"""Run each model's own backward pass from end to end, and check that the recorded calls account for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onnxdiff.core.claims import MODEL_GRADIENTS, Agrees, Claim, Differs, Status, Unknown, Witness
from onnxdiff.core.draws import upstream_gradients
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import LOSS, READ
from onnxdiff.core.place import Place
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import both
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.comparison import Widest, as_in_a, gaps_by_name, widest
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.selection import Selection


@dataclass(frozen=True)
class ModelGradients:
    """The parameters' gradients from both models' own backward pass."""

    gradients: Mapping[SideName, Arrays] = field(default_factory=dict)
    gaps: Mapping[str, float] = field(default_factory=dict)
    """Relative to their size, by A's names."""
    failures: Mapping[SideName, Failed] = field(default_factory=dict)

    @property
    def are_apart(self) -> bool:
        return any(size > tolerances.VISIBLE for size in self.gaps.values())


@dataclass(frozen=True, eq=False)
class UnrecordedGradient(Witness):
    """A model's own backward pass gives a parameter another gradient than its recorded calls do."""

    side: SideName
    owner: str
    place: Place
    apart: Widest

    @property
    def fault(self) -> str:
        return f"{self.side} changes the gradient of {self.apart.name}"


@dataclass(frozen=True, eq=False)
class BackwardCrash(Witness):
    side: SideName
    owner: str
    evaluator: Evaluator
    reason: str

    @property
    def fault(self) -> str:
        return f"{self.side} crashes"


def paired_upstream(models: ModelPair) -> dict[SideName, Arrays]:
    """The same upstream gradients for both sides, each by its own paths."""
    found: dict[SideName, Arrays] = {}
    for side in SIDES:
        capture = models.sides[side].capture
        paths = {value: path for path, value in reversed(list(capture.outputs.items()))}
        shared = [paths[x[side] or ""] for x in models.outputs if x.a and x.b and not x.path.startswith(READ)]
        found[side] = upstream_gradients(capture, [LOSS] if LOSS in capture.outputs else shared)
    return found


def model_gradients(models: ModelPair, run: Callable[[SideName], Arrays]) -> ModelGradients:
    """`run` makes one side's pass."""
    a, b = both(lambda: attempt(run, "a"), lambda: attempt(run, "b"))
    if isinstance(a, Failed) or isinstance(b, Failed):
        return ModelGradients(failures={s: x for s, x in zip(SIDES, (a, b), strict=True) if isinstance(x, Failed)})
    return ModelGradients({"a": a, "b": b}, gaps_by_name(a, as_in_a(models, b)))


def drift_by_region(models: ModelPair, whole: ModelGradients) -> dict[int, float]:
    """For each region with weights, the widest gap between their gradients."""
    found = {
        region.index: [whole.gaps[name] for call in region.a.calls for name in call.inputs if name in whole.gaps]
        for region in models.regions
    }
    return {index: max(gaps) for index, gaps in found.items() if gaps}


def confirmed_regions(models: ModelPair, whole: ModelGradients) -> set[int] | None:
    """Those whose gap would show in the whole models' gradients, which agree. None if those are far apart."""
    if not whole.gaps or not all(size < tolerances.BEYOND_PRECISION for size in whole.gaps.values()):
        return None
    # A gradient of zero, as behind a zero gain, would show nothing.
    telling = not whole.are_apart and all(whole.gradients["a"][x].any() for x in whole.gaps)
    return behind_a_gradient(models, whole) if telling else set()


def behind_a_gradient(models: ModelPair, whole: ModelGradients) -> set[int]:
    """The regions that a gradient came through on its way to a parameter."""
    flowing = {name for name in whole.gaps if whole.gradients["a"][name].any()}
    return models.after(region.index for region in models.regions if not flowing.isdisjoint(region.a.program.leaves))


def verify_whole_pass(
    models: ModelPair, upstream: Mapping[SideName, Arrays], whole: ModelGradients, so_far: Result, selection: Selection
) -> Result:
    """A hook changes a gradient without being a call, and shows only here."""
    for side, failure in whole.failures.items():
        if failure.crashed and len(whole.failures) == 1:
            crash = BackwardCrash(side, models.name(side), models.sides[side], failure.reason)
            return _claims(Differs(crash), failure)
        return unknown(MODEL_GRADIENTS, f"The whole models' gradients were not compared: {failure.reason}.", "backward")
    doubts = [Unknown(x.reason or "") for x in so_far.regions if x.result == "not judged"][:1]
    a, b = whole.gradients["a"], whole.gradients["b"]
    apart = widest(a, as_in_a(models, b), whole.gaps)
    if apart is None:
        return _claims(Agrees("the two passes give the same gradients"), *(() if a and b else doubts))

    def unrecorded(side: SideName) -> Status:
        if apart.relative <= tolerances.UNRECORDED / 2:  # Then neither is far enough from its recorded calls.
            return Agrees("the two passes are close")
        own = whole.gradients[side]
        return attempt(against_calls, models.sides[side], side, models.name(side), own, upstream[side], selection)

    statuses = both(lambda: unrecorded("a"), lambda: unrecorded("b"))
    if failures := [status for status in statuses if isinstance(status, Failed)]:
        return _claims(*failures)
    found = [status for status in statuses if isinstance(status, Differs)]
    explained = so_far.differs or any(region.result == "ignored" for region in so_far.regions)
    if explained and len(found) == len(SIDES):
        return _claims(Unknown("both models change a gradient outside their calls, as a hook does"))
    result = _claims(*(found[:1] or statuses), *doubts)
    if found or explained or doubts or any(region.is_random for region in models.regions):
        return result
    message = (
        f"The whole models' gradients of {apart.name} differ by up to {apart.largest:.3g} at a scale of "
        f"{apart.scale:.3g}. Every region's gradients agree on equal input, so that is magnified rounding."
    )
    return result + Result(notes=(Finding("rounding", message, phase="backward"),))


def _claims(*statuses: Status) -> Result:
    return claimed(*(Claim((MODEL_GRADIENTS,), status, "backward") for status in statuses))


def against_calls(
    side: Evaluator, name: SideName, owner: str, own: Arrays, upstream: Arrays, selection: Selection
) -> Status:
    """Whether the model's `own` gradients are those that its recorded calls give."""
    capture = side.capture
    graph = Graph(capture, (capture.outputs[path] for path in upstream))
    program = Program.of(graph.calls, graph.outputs)
    request = BackwardPass.of(
        program, capture.tensors.__getitem__, lambda x: capture.values[x].requires_grad, upstream.values()
    )
    places = {key: calls[0].place for key in own if (calls := graph.consumers[key])}
    recorded = {str(key): array for key, array in side.dense_gradients(request).items()}
    chosen = {key: own[key] for key in places if not selection.leaves_out_place(places[key])}
    apart = widest(chosen, recorded, gaps_by_name(chosen, recorded))
    if apart is None or apart.relative <= tolerances.UNRECORDED:
        return Agrees("the recorded calls give the model's own gradients")
    return Differs(UnrecordedGradient(name, owner, places[apart.name], apart))
