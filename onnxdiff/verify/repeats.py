"""Find the calls whose result changes from run to run on equal inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import REPEATS, Agrees, Claim, Differs, Witness
from onnxdiff.core.framework import Framework
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import SideName, finding_at
from onnxdiff.core.result import Result, claimed, doubted
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.recording.recording import Recording
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.opaque import estimated_bound
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.selection import Selection

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True, order=True)
class _Change:
    excess: float
    """The largest, as a multiple of the call's bound."""
    description: str
    repeats: int = 0
    """How many of them differ from the first run."""


@dataclass(frozen=True, eq=False)
class Unsteady(Witness):
    side: SideName
    framework: Framework
    place: Place
    change: _Change
    times: int

    @property
    def fault(self) -> str:
        return "changes from run to run"


def verify_repeats(side: Side, evaluator: Evaluator, name: SideName, times: int, selection: Selection) -> Result:
    """One claim for each unsteady place. It differs if the change is more than rounding."""
    outcomes = attempt(side.perform, partial(_repeat_calls, times), "repeating the calls")
    if isinstance(outcomes, Failed):
        return _not_repeated(name, None, f"The calls of side {name}", outcomes)
    result = claimed(Claim((REPEATS,), Agrees("the other calls give the same bits each time")))
    worst: dict[Place, _Change] = {}
    refusals: dict[Place, Failed] = {}
    for index, outcome in outcomes.items():
        if selection.leaves_out_place(place := evaluator.capture.calls[index].place):
            continue
        if isinstance(outcome, Failed):
            refusals.setdefault(place, outcome)
        else:
            worst[place] = max(outcome, worst.get(place, outcome))
    for place, change in worst.items():
        witness = Unsteady(name, evaluator.framework, place, change, times)
        status = Differs(witness) if change.excess > 1 else Agrees("it changes by no more than rounding", witness)
        result += claimed(Claim((REPEATS,), status))
    return sum((_not_repeated(name, place, short_name(place.op), why) for place, why in refusals.items()), result)


def _not_repeated(side: SideName, place: Place | None, what: str, failure: Failed) -> Result:
    message = f"{what} could not be repeated: {failure.reason.rstrip('.')}."
    return doubted(REPEATS, finding_at(side, place, "unexplained", message))


def _repeat_calls(times: int, side: LocalSide) -> dict[int, _Change | Failed]:
    """For each call that is not known to be steady, its change or why it cannot be run again."""
    calls = [call for call in side.recording.capture.calls if not call.random]
    outcomes = {call.index: attempt(_repeat, side.recording, call, times) for call in calls}
    return {index: outcome for index, outcome in outcomes.items() if outcome is not None}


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
        reference = attempt(evaluate, call.fragment, [exact(array) for array in inputs], native=True)
        if reference and [each.shape for each in reference] == [result.shape for result in results]:
            return [each.radius for each in reference]
    return [estimated_bound(result, inputs) for result in results]


def _change(first: np.ndarray, again: np.ndarray, bound: np.ndarray) -> _Change:
    apart = deviation(Bounded(first, bound), Bounded(again, bound))
    if not apart.agrees:
        return _Change(apart.excess, apart.describe())
    return _Change(apart.excess, f"Two runs are {apart.relative:.2g} of the values' size apart.")
