"""Find the calls whose result changes from run to run on equal inputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Call
from onnxdiff.core.framework import Framework
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, SideName, finding_at
from onnxdiff.core.result import REPEATS, Result, observed
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.selection import Selection
from onnxdiff.recording.recording import Recording
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.opaque import estimated_bound
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side

Arrays = Sequence[np.ndarray]

_OWN_CODE = "If the call is your own, look for a race, uninitialised memory, kept state or an unseeded generator."


@dataclass(frozen=True, order=True)
class _Change:
    excess: float
    """The largest, as a multiple of the call's bound."""
    description: str
    repeats: int = 0
    """How many of them differ from the first run."""


def judge_repeats(side: Side, evaluator: Evaluator, name: SideName, times: int, selection: Selection) -> Result:
    """A call that varies by more than rounding is a finding."""
    said = repeat_notes(side, evaluator, name, times)
    said = [each for each in said if not (getattr(each, name) and selection.leaves_out_place(getattr(each, name)))]
    findings = (each for each in said if each.cause == "kernel")
    doubt = next((each.message for each in said if each.cause == "unexplained"), None)
    return observed(REPEATS, findings, doubt) + Result(notes=tuple(each for each in said if each.cause != "kernel"))


def repeat_notes(side: Side, evaluator: Evaluator, name: SideName, times: int) -> Sequence[Finding]:
    """One for each unsteady place. The cause is `rounding` within the call's bound, and `kernel` beyond it."""
    if times < 1:
        return ()
    try:
        outcomes = side.perform(partial(_repeat_calls, times), "repeating the calls")
    except NotEvaluable as error:
        return (_not_repeated(name, None, f"The calls of side {name}", str(error)),)
    worst: dict[Place, _Change] = {}
    refusals: dict[Place, str] = {}
    for index, outcome in outcomes.items():
        place = evaluator.capture.calls[index].place
        if isinstance(outcome, str):
            refusals.setdefault(place, outcome)
        else:
            worst[place] = max(outcome, worst.get(place, outcome))
    return (
        *(_finding(name, evaluator.framework, place, change, times) for place, change in worst.items()),
        *(_not_repeated(name, place, short_name(place.op), reason) for place, reason in refusals.items()),
    )


def _finding(side: SideName, framework: Framework, place: Place, change: _Change, times: int) -> Finding:
    rounding = change.excess <= 1
    size = "by no more than rounding" if rounding else "by more than rounding allows"
    return finding_at(
        side,
        place,
        "rounding" if rounding else "kernel",
        f"The result of {short_name(place.op)} changes from run to run on equal inputs, {size}.",
        fix=framework.determinism if rounding else f"{framework.determinism} {_OWN_CODE}",
        evidence=f"It changed in {change.repeats} of {times} repeat{'s' * (times > 1)}. {change.description}",
        kind=f"{side} {place.op} unsteady",
    )


def _not_repeated(side: SideName, place: Place | None, what: str, reason: str) -> Finding:
    return finding_at(side, place, "unexplained", f"{what} could not be repeated: {reason.rstrip('.')}.")


def _repeat_calls(times: int, side: LocalSide) -> dict[int, _Change | str]:
    """For each call that is not known to be steady, its change or why it cannot be run again."""
    outcomes: dict[int, _Change | str] = {}
    for call in side.recording.capture.calls:
        try:
            if not call.random and (change := _repeat(side.recording, call, times)):
                outcomes[call.index] = change
        except NotEvaluable as error:
            outcomes[call.index] = str(error)
    return outcomes


def _repeat(recording: Recording, call: Call, times: int) -> _Change | None:
    inputs = [recording.capture.tensors[name] for name in call.inputs]
    # Replays are held against a replay, since the recorded run's operands lay elsewhere in memory, and that can round.
    first = [np.array(result) for result in recording.replay(call.index, inputs)]
    bounds: Arrays | None = None
    changes: list[_Change] = []
    for _ in range(times):
        again = recording.replay(call.index, inputs)
        if [result.shape for result in again] != [result.shape for result in first]:
            changes.append(_Change(np.inf, "Even its shape changes."))
        elif not all(map(same_bits, first, again)):
            bounds = bounds or _bounds(call, inputs, first)
            changes.append(max(map(_change, first, again, bounds)))
    return _Change(max(changes).excess, max(changes).description, len(changes)) if changes else None


def _bounds(call: Call, inputs: Arrays, results: Arrays) -> Arrays:
    """An unsteady call fails its audit, so its fragment is used without that trust, and only for the bound's size."""
    if call.fragment is not None:
        with suppress(NotEvaluable):
            reference = evaluate(call.fragment, [exact(array) for array in inputs], native=True)
            if [each.shape for each in reference] == [result.shape for result in results]:
                return [each.radius for each in reference]
    return [estimated_bound(result, inputs) for result in results]


def _change(first: np.ndarray, again: np.ndarray, bound: np.ndarray) -> _Change:
    apart = deviation(Bounded(first, bound), Bounded(again, bound))
    if not apart.agrees:
        return _Change(apart.excess, apart.describe())
    return _Change(apart.excess, f"Two runs are {apart.relative:.2g} of the values' size apart.")
