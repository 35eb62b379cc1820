"""Let the live model's calls run in place of those that a golden run cannot repeat.

A live call stands in once it has given the golden call's recorded results on that call's recorded operands. A name
proves nothing: the code behind a custom operator can change while its name stays.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.program import without_dropout
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.opaque import bound_opaque
from onnxdiff.reference.runtime import run_fragment
from onnxdiff.reference.sampling import typical_size

_MOST_TRIED = 4


@dataclass(frozen=True)
class Changed:
    """A golden call that no live call repeats."""

    golden: Call
    live: Call | None = None
    """The same operation in the same module, where it is certain to compute something else now."""
    evidence: str | None = None
    excess: float | None = None


class Substitutes:
    """`recomputed`: the golden operands are ONNX Runtime's, and so not quite those that gave the recorded results."""

    def __init__(self, live: Evaluator, golden: Evaluator, *, recomputed: bool) -> None:
        self._live, self._golden, self._recomputed = live, golden, recomputed
        self._substitutes: dict[int, Call] = {}
        self.changed: list[Changed] = []
        own, stored = _by_signature(live.capture), _by_signature(golden.capture)
        for signature, calls in stored.items():
            for call in calls:
                if not golden.audits[call.index].confirms_fragment:
                    self._settle(call, _likeliest(call, calls, own.get(signature, [])))

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The golden side's `Replay`. A substitute was tried with its own arguments, and vouches for no others."""
        golden, fragment = self._golden, self._golden.capture.calls[call].fragment
        counterpart = self._substitutes.get(call)
        if counterpart and self._live.replay and (overrides or {}) == without_dropout(counterpart):
            return self._live.replay(counterpart.index, inputs, overrides, contiguous=contiguous)
        if fragment and golden.audits[call].result == "clean" and not overrides:
            # The judge confirms by replays what this input does not show, and would otherwise say nothing.
            return run_fragment(fragment, inputs)
        if golden.replay is None:
            raise NotEvaluable("the reference cannot run this call again")
        return golden.replay(call, inputs, overrides, contiguous=contiguous)

    def _settle(self, call: Call, candidates: Sequence[Call]) -> None:
        if call.random:
            # The draws differ from run to run. The judge compares their rates, and replays the rest without them.
            if counterpart := next(
                (x for x in candidates if x.place.op == call.place.op and not _differing(x, call)), None
            ):
                self._substitutes[call.index] = counterpart
            return
        changes = []
        for counterpart in candidates:
            try:
                change = self._change(counterpart, call)
            except NotEvaluable:
                if _same_place(counterpart, call):
                    return
                continue
            if change is None:
                self._substitutes[call.index] = counterpart
                return
            if _same_place(counterpart, call):
                changes.append(change)
        self.changed.append(changes[0] if changes else Changed(call))

    def _change(self, counterpart: Call, call: Call) -> Changed | None:
        if counterpart.place.op == call.place.op and (arguments := _differing(counterpart, call)):
            return Changed(call, counterpart, arguments)
        now, then = self._live.capture.tensors, self._golden.capture.tensors
        if all(not gap(now[x], then[y]).any() for x, y in zip(counterpart.outputs, call.outputs, strict=True)):
            return None
        operands = [self._operand(now[x], then[y]) for x, y in zip(counterpart.inputs, call.inputs, strict=True)]
        dtypes = [self._live.capture.values[name].dtype for name in counterpart.inputs]
        results = bound_opaque(lambda arrays: tuple(self._live.native(counterpart, arrays)), operands, dtypes)
        if [result.shape for result in results] != [then[name].shape for name in call.outputs]:
            return Changed(call, counterpart, "Its results have other shapes.")
        # The golden run rounded too, by no more than this one may.
        found = [
            deviation(x, Bounded(exact(then[y]).value, x.error)) for x, y in zip(results, call.outputs, strict=True)
        ]
        worst = max(found, key=lambda each: each.excess)
        if worst.agrees and any(each.vacuous > tolerances.MOSTLY for each in found):
            raise NotEvaluable("rounding alone could change its result entirely")
        return None if worst.agrees else Changed(call, counterpart, worst.describe(), worst.excess)

    def _operand(self, now: np.ndarray, then: np.ndarray) -> Bounded:
        if not (self._recomputed and is_float(then.dtype)):
            return exact(then)
        value = exact(then).value
        reach = min(float(gap(exact(now).value, value).max(initial=0)), tolerances.RECOMPUTED * typical_size(value))
        return Bounded(value, np.full(value.shape, reach))


def _by_signature(capture: Capture) -> dict[Hashable, list[Call]]:
    """The calls that lead to an output, by the shapes and types of their operands and results."""
    found: dict[Hashable, list[Call]] = defaultdict(list)
    for call in Graph(capture, capture.outputs.values()).calls:
        values = ([capture.values[name] for name in names] for names in (call.inputs, call.outputs))
        found[tuple(tuple((value.shape, value.dtype) for value in group) for group in values)].append(call)
    return found


def _likeliest(call: Call, stored: Sequence[Call], own: Sequence[Call]) -> list[Call]:
    """The same operation in the same module first, and of a loop the same pass. An ONNX file has no such names."""

    def is_kin(other: Call) -> bool:
        return _same_place(other, call)

    if kin := list(filter(is_kin, own)):
        position = sum(is_kin(other) for other in stored if other.index < call.index)
        return [kin[i] for i in sorted(range(len(kin)), key=lambda i: abs(i - position))[:_MOST_TRIED]]
    return sorted(own, key=lambda other: (other.place.module != call.place.module, abs(other.index - call.index)))[
        :_MOST_TRIED
    ]


def _same_place(a: Call, b: Call) -> bool:
    return (a.place.module, a.place.op) == (b.place.module, b.place.op)


def _differing(counterpart: Call, call: Call) -> str:
    """A release may add an argument, and a number that was read from a tensor carries that run's rounding."""
    names = [
        name
        for name, value in counterpart.arguments.items()
        if name in call.arguments and repr(value) != repr(call.arguments[name])
        if name not in without_dropout(counterpart) and not (counterpart.follows_readout and isinstance(value, float))
    ]
    return " ".join(f"{name} is {counterpart.arguments[name]!r}, and was {call.arguments[name]!r}." for name in names)
