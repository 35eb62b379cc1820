"""Compare two logs, or two series of captures step by step.

The first step is judged as any two captures are. After it the weights drift apart, by rounding at the least, so each
later step is judged with B's weights in both models, and the drift is measured apart from that.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from onnxdiff.commands import compare
from onnxdiff.commands.joining import joined, named
from onnxdiff.commands.options import Request
from onnxdiff.core.capture import Capture, Update
from onnxdiff.core.claims import UPDATES
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result, observed
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import OnnxdiffError
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.weights import WeightPair, pair_weights
from onnxdiff.ranks.accumulation import accumulated, scaled
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference import tolerances
from onnxdiff.sides.capture_side import StoredSide, check_comparable
from onnxdiff.sides.side import Side
from onnxdiff.storage.reading import StoredCapture, read_capture
from onnxdiff.storage.steps import step_folder, steps_in
from onnxdiff.verify.gradients.scales import loss_scale
from onnxdiff.verify.logs import compare_logs
from onnxdiff.verify.updates.drift import WeightGap, change_gap, weight_gap
from onnxdiff.verify.verdict import expected


def run_log(request: Request) -> Result:
    return compare_logs(*(each.model.path for each in request.subjects.values()))


class Step(NamedTuple):
    number: int
    a: StoredCapture
    b: StoredCapture
    amended: Callable[[Result], Result] = lambda result: result
    judge: Callable[[StoredCapture, StoredCapture], Result] | None = None
    """Takes the place of the comparison call by call."""


def run_series(request: Request) -> Result:
    a, b = (each.model.path for each in request.subjects.values())
    steps, lone = _shared_steps(a, b)
    with scratch_folder() as scratch:
        return Result(notes=tuple(lone)) + compare_steps(request, _calls(a, b, steps, scratch))


def _calls(a: Path, b: Path, steps: Sequence[int], scratch: Path) -> Iterator[Step]:
    """With A's loss on B's scale, and with each update told of the calls that lead to it."""
    waiting: list[tuple[StoredCapture, StoredCapture, float]] = []
    for step in steps:
        x, y = (read_capture(step_folder(each, step)) for each in (a, b))
        factor = loss_scale(x.capture, y.capture)
        x = replace(x, capture=scaled(x.capture, factor, scratch))
        waiting = [each for each in waiting if each[1].options.update == y.options.update]
        if x.capture.gradients and y.capture.gradients:
            waiting.append((x, y, factor))
        if x.capture.update and y.capture.update and waiting:
            own, other, factors = zip(*waiting, strict=True)
            x = replace(x, capture=accumulated(x.capture, [each.capture for each in own], scratch, factors))
            y = replace(
                y, capture=accumulated(y.capture, [each.capture for each in other], scratch, [1.0] * len(other))
            )
        yield Step(step, x, y)


def compare_steps(request: Request, steps: Iterable[Step]) -> Result:
    """Each finding is said once, with the steps that it occurs in."""
    quiet = replace(request, options=replace(request.options, details=False), progress=lambda step: None)
    results: dict[int, Result] = {}
    apart: dict[int, WeightGap] = {}
    updates: dict[int, WeightGap] = {}
    earlier: tuple[int, tuple[Capture, Capture]] | None = None
    taken: dict[SideName, Update] = {}
    for step, x, y, amended, judge in steps:
        request.progress(f"Comparing step {step}")
        if judge is None:
            check_comparable(x, y)
        x, y = _following(x, "a", taken), _following(y, "b", taken)
        captures = x.capture, y.capture
        with scratch_folder() as scratch:
            if earlier:
                graph_a, graph_b = (Graph(each, each.outputs.values()) for each in captures)
                weights = pair_weights(graph_a, graph_b, request.options.pairs).pairs
                if (gap := weight_gap(weights, *captures)) and gap.size:
                    apart[step] = gap
                if (
                    gap := change_gap(weights, earlier[1], captures, step - earlier[0])
                ) and gap.size > tolerances.UPDATES_ALIKE:
                    updates[step] = gap
                x = _with_weights_of(y.capture, x, weights, scratch)
            sides: dict[SideName, Side] = {"a": StoredSide(x), "b": StoredSide(y)}
            found = judge(x, y) if judge else compare.run(sides, replace(quiet, mode=stored_mode(x, y))).result
            results[step] = amended(found)
        # A step that has been judged is left out of the change up to the next call.
        judged = stored_mode(x, y).steps
        earlier = step, (_after_its_step(captures[0]), _after_its_step(captures[1])) if judged else captures
    # In later steps the recorded values are apart because the weights are, which those steps would call rounding.
    for step in list(results)[1:]:
        results[step] = replace(results[step], notes=tuple(x for x in results[step].notes if x.cause != "rounding"))
    result = joined({str(step): each for step, each in results.items()}, "step")
    drawn = earlier is not None and any(call.random for each in earlier[1] for call in each.calls)
    explained = any(claim.differs and claim.phase != "state" for claim in result.claims)
    between = expected(request.options.mode) + Result(
        notes=tuple(_drift_notes(apart, {} if explained else updates, drawn=drawn))
    )
    if updates or not request.options.steps:
        between += observed(UPDATES, doubt="the two runs changed their weights differently" if updates else None)
    return between + result


def _following(stored: StoredCapture, side: SideName, taken: dict[SideName, Update]) -> StoredCapture:
    """With its update told of the one before, where that was recorded. `taken` holds each side's latest."""
    if (update := stored.capture.update) is None:
        return stored
    if side in taken and taken[side].earlier + 1 == update.earlier:
        update = replace(update, previous=taken[side])
    taken[side] = replace(update, accumulation=None)
    return replace(stored, capture=replace(stored.capture, update=update))


def _after_its_step(capture: Capture) -> Capture:
    assert capture.update is not None
    written = {name: capture.tensors[last] for name, last in capture.state.items()}
    return replace(capture, tensors=ChainMap({**written, **capture.update.weights}, cast(Any, capture.tensors)))


def stored_mode(a: StoredCapture, b: StoredCapture) -> Mode:
    """Gradients and updates are judged where both hold them."""
    x, y = a.capture, b.capture
    backward = x.gradients is not None and y.gradients is not None
    stepped = all(each.update and each.update.weights for each in (x, y))
    return Mode(a.options.train, backward, int(backward and stepped))


def _shared_steps(a: Path, b: Path) -> tuple[list[int], list[Finding]]:
    found = [steps_in(a), steps_in(b)]
    for folder, steps in zip((a, b), found, strict=True):
        if not steps:
            raise OnnxdiffError(f"{folder} holds no steps. Compare a series with another that onnxdiff.record wrote.")
    shared = set(found[0]) & set(found[1])
    if not shared:
        raise OnnxdiffError(f"{a} and {b} have no step in common. Record both with the same `every`.")
    notes = [
        Finding("unexplained", f"Only {folder} has {named('step', lone)}, which could not be compared.")
        for folder, steps in zip((a, b), found, strict=True)
        if (lone := sorted(set(steps) - shared))
    ]
    return sorted(shared), notes


def _with_weights_of(b: Capture, a: StoredCapture, pairs: Sequence[WeightPair], scratch: Path) -> StoredCapture:
    writer = TensorWriter(scratch / "weights")
    for name, array in TransferredWeights(differing(pairs, a.capture, b), a.capture, b).items():
        writer.add(name, array)
    tensors = {**a.capture.tensors, **writer.tensors}
    own = {name: a.capture.tensors[name] for name in writer.tensors}
    return replace(a, capture=replace(a.capture, tensors=tensors, replaced=own))


def _drift_notes(apart: Mapping[int, WeightGap], updates: Mapping[int, WeightGap], *, drawn: bool) -> Iterable[Finding]:
    if updates:
        step, gap = next(iter(updates.items()))
        yield Finding(
            "unexplained",
            f"The two runs changed their weights differently, first before step {step}: the changes of {gap.name} "
            f"differ by {gap.size:.2g} of their size. The captures do not tell why.",
            gap.a,
            gap.b,
            phase="step",
            fix="Compare the two live models with --train --steps, which judges the gradients and the optimizers.",
        )
    if apart:
        gap = apart[step := max(apart)]
        draws = "The runs draw random numbers, which can move their outputs and weights apart. " if drawn else ""
        yield Finding(
            "weights" if updates else "unexplained" if drawn or gap.size > tolerances.UPDATES_ALIKE else "rounding",
            f"By step {step} the weights are up to {gap.size:.2g} of their size apart, in {gap.name}. {draws}"
            "The steps after the first were judged with b's weights on both sides.",
            gap.a,
            gap.b,
            phase="step",
        )
