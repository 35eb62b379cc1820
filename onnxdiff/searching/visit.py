"""The worker's part of a search: screen one source's cases, reduce each alarm, and confirm it in a fresh process."""

import gc
import os
import random
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.converter import Converter
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.processes import OBJECTS_BETWEEN_COLLECTIONS
from onnxdiff.core.registry import load_converter
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.failures import user_error
from onnxdiff.searching.bench import Bench, Packed
from onnxdiff.searching.cases import Case, environment, function_of
from onnxdiff.searching.defects import FAILURE, Defect, Key, features, key_of
from onnxdiff.searching.forking import Ended, Limits, Tell, forked
from onnxdiff.searching.layers import ModelCall, model_calls
from onnxdiff.searching.plans import Plan, plans_for
from onnxdiff.searching.reduction import fits_its_layer, needs_of, smallest, undone
from onnxdiff.searching.screen import Alarm, Risk, Screen, phase_of
from onnxdiff.searching.seeds import framework_sources
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.single.invariants import Inconsistent, fault_of

_MOST_CRASHES = 8
_MOST_CRASHES_IN_A_REDUCTION = 12
_MOST_IN_VAIN = 2
_CRASH = fault_of("crash")
_SECONDS_TO_IMPORT = 120


@dataclass(frozen=True)
class Described:
    """A source, as the command sees it."""

    places: Sequence[Place]
    left_out: str | None = None


@dataclass
class Visited:
    valid: Counter[Place] = field(default_factory=Counter)
    judged: set[int] = field(default_factory=set)
    """The sources whose seeds gave the valid cases."""
    cases: int = 0
    defects: list[Defect] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    framework: str | None
    """None for the model that the worker has loaded."""
    inputs: Inputs
    device: str
    limits: Limits
    scratch: Path


@dataclass(frozen=True)
class _Began:
    index: int
    plan: Plan


@dataclass(frozen=True)
class _Raised:
    """An alarm, or the one that a crash would be."""

    key: Key
    fault: str
    """The failed test, and its error. They stay through a reduction, which would otherwise slip to another defect."""

    @property
    def test(self) -> tuple[str, str, str]:
        return self.key.function, self.key.phase, self.fault


@dataclass(frozen=True)
class _Reduced:
    key: Key
    case: Packed


_HELD = ExitStack()
_searches: list["_Search"] = []


def start(settings: Settings, side: LocalSide | None) -> tuple[list[Described], dict[str, str]]:
    """A job for the worker. Gives the sources, and the environment."""
    search = _Search(settings, side)
    _searches.append(search)
    if settings.device == "cpu":
        # A copy of a process cannot use a GPU that a library has touched. So for a GPU each copy imports them anew.
        search.calls()
        gc.freeze()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    ended = search.forked(lambda tell: tell(search.described()))
    if not ended.told:
        raise OnnxdiffError(f"The search could not start on {settings.device}. --verbose shows why.")
    return ended.told[-1]


def visit(source: int, draws: str, known: Mapping[Key, bool], side: LocalSide | None) -> Visited:
    """A job for the worker. `draws` seeds all choices. `known` has the defects so far, and which needed a mutation."""
    return _Visit(_searches[-1], source, draws).run(dict(known))


class _Search:
    def __init__(self, settings: Settings, side: LocalSide | None) -> None:
        self.settings, self.side = settings, side
        self.converter: Callable[[], Converter] = cache(self._converter)
        self.calls: Callable[[], list[ModelCall]] = cache(self._calls)

    def _converter(self) -> Converter:
        if self.side:
            return self.side.converter
        converter = load_converter(self.settings.framework or "")
        _HELD.enter_context(converter.prepare())
        return converter

    def _calls(self) -> list[ModelCall]:
        """The model's, if there is one. What else each copy needs is loaded too."""
        framework_sources(self.converter())
        environment(self.converter(), self.settings.device)
        if self.side is None:
            return []
        try:
            return model_calls(self.side, self.settings.inputs)
        except Exception as error:
            raise user_error(f"The model fails on its input ({self.settings.inputs})", error, "") from error

    def described(self) -> tuple[list[Described], dict[str, str]]:
        converter, device = self.converter(), self.settings.device
        converter.to_tensor(np.zeros(1, np.float32), device)
        if self.side:
            sources = [Described(call.places, call.left_out) for call in self.calls()]
        else:
            sources = [Described([source.place]) for source in framework_sources(converter)]
        return sources, dict(environment(converter, device))

    def forked(self, work: Callable[[Tell], object]) -> Ended:
        def prepared(tell: Tell) -> None:
            self.calls()
            os.chdir(self.settings.scratch)
            warnings.simplefilter("ignore")
            np.seterr(all="ignore")
            work(tell)

        limits = self.settings.limits
        return forked(
            prepared, limits if self.settings.device == "cpu" else replace(limits, seconds=_SECONDS_TO_IMPORT)
        )


class _Visit:
    """Its public method runs in the worker, and those that take `tell` in a copy of that.

    The worker itself never runs a case, so each copy starts from memory that none has touched.
    """

    def __init__(self, search: _Search, source: int, draws: str) -> None:
        self._search, self._source, self._draws = search, source, draws

    def run(self, found: dict[Key, bool]) -> Visited:
        visited, in_vain = Visited(), Counter[object]()
        for plan, raised in self._alarms(visited):
            # That a model meets a defect as it is matters more than that a mutation of it would.
            is_own = self._search.side is not None and not plan.mutations
            known = [key for key, is_mutated in found.items() if not (is_own and is_mutated)]
            if in_vain[raised.test] >= _MOST_IN_VAIN or any(key.explains(raised.key) for key in known):
                continue
            forms = self._reduced(plan, raised, known)
            # A small form may have raised its alarm only because an earlier one had corrupted that copy.
            confirmed = (self._confirmed(each, raised) for each in (*forms[1:][-1:], *forms[:1]))
            if defect := next(filter(None, confirmed), None):
                visited.defects.append(defect)
                found[defect.key] = bool(defect.changes)
            else:
                in_vain[raised.test] += 1
        return visited

    def _alarms(self, visited: Visited) -> Iterator[tuple[Plan, _Raised]]:
        """After a crash a new copy goes on with the next case."""
        first, broken = 0, set[int]()
        for _ in range(_MOST_CRASHES):
            ended = self._search.forked(partial(self._screen_all, first, broken))
            began, risk = None, None
            for message in ended.told:
                match message:
                    case _Began():
                        began, risk = message, None
                        visited.cases += 1
                    case ("risk", raised):
                        risk = raised
                    case ("valid", source, place, raised) if began:
                        visited.valid[place] += 1
                        visited.judged.add(source)
                        if raised:
                            yield began.plan, raised
            if ended.finished or began is None:
                return
            if ended.crash and risk:
                yield began.plan, risk
            elif not began.plan.mutations:
                broken.add(began.plan.seed)
            first = began.index + 1

    def _reduced(self, plan: Plan, raised: _Raised, known: Sequence[Key]) -> list[_Reduced]:
        """Ever smaller forms. After a crash a new copy takes the same steps, and is told the answers so far."""
        answers: list[bool] = []
        for _ in range(_MOST_CRASHES_IN_A_REDUCTION):
            ended = self._search.forked(partial(self._reduce, plan, raised, known, answers))
            if ended.finished or not ended.told:
                break
            answers += [each for each in ended.told if isinstance(each, bool)]
            answers.append(bool(ended.crash) and ended.told[-1] == ("risk", raised.test))
        return [each for each in ended.told if isinstance(each, _Reduced)]

    def _confirmed(self, reduced: _Reduced, raised: _Raised) -> Defect | None:
        ended = self._search.forked(partial(self._confirm, reduced))
        defect = ended.told[-1] if ended.told else None
        if not isinstance(defect, Defect) or _test_of(defect.witness) != raised.test:
            return None
        if not (isinstance(defect.witness, Inconsistent) and defect.witness.test == "crash"):
            return defect
        failure = Failed(f"The process ended with: {ended.crash}", crashed=True)
        return replace(defect, witness=replace(defect.witness, found=failure)) if ended.crash else None

    def _screen_all(self, first: int, broken: Collection[int], tell: Tell) -> None:
        case: Case

        def screen(plan: Plan) -> None:
            nonlocal case
            case = bench.case(plan)
            alarm = bench.screen.alarm(case, gradients=plan.gradients)
            raised = alarm and _Raised(key_of(case, alarm), _fault_of(alarm))
            tell(("valid", bench.source_of(case), case.seed.place, raised))

        bench = self._bench(lambda risk: tell(("risk", risk and _crash(case, risk))))
        plans = plans_for(bench.seeds, random.Random(self._draws), of_model=self._search.side is not None)
        for index, planned in enumerate(plans):
            if index >= first and (plan := bench.on_valid_seed(planned, broken)):
                tell(_Began(index, plan))
                attempt(screen, plan)

    def _reduce(self, plan: Plan, raised: _Raised, known: Sequence[Key], answers: Sequence[bool], tell: Tell) -> None:
        bench = self._bench(lambda risk: tell(("risk", risk and (function_of(risk.op), risk.phase, _CRASH))))
        earlier = iter(answers)

        def alarm_of(make: Callable[[], Case]) -> Alarm | None:
            if not fits_its_layer(bench.screen.converter, case := make()):
                return None
            return bench.screen.alarm(case, gradients=raised.key.phase == "backward")

        def shows(make: Callable[[], Case]) -> bool:
            if (answer := next(earlier, None)) is None:
                tell(("risk", None))
                alarm = attempt(alarm_of, make)
                answer = isinstance(alarm, Alarm) and _test_of(alarm) == raised.test
                tell(answer)
            return answer

        case, needs = needs_of(bench.case(undone(plan, bench.case, shows)), shows)
        key = raised.key.needing(needs)
        tell(("risk", None))
        if not any(each.explains(key) for each in known) and fits_its_layer(bench.screen.converter, case):
            tell(_Reduced(key, packed := bench.packed(case)))
            smallest(case, shows, lambda smaller: tell(_Reduced(key, packed.holding(smaller))))

    def _confirm(self, reduced: _Reduced, tell: Tell) -> None:
        def told(alarm: Alarm | None) -> None:
            if alarm is None:
                return tell(None)
            # What is left of the side is plain data, which is enough for a finding and a reproducer.
            bare: Any = replace(alarm, side=replace(alarm.side, replay=None, differentiate=None))
            tell(Defect(reduced.key, bare, bench.origin, case.changes))

        bench = self._bench(lambda risk: told(risk.witness() if risk else None), confirming=True)
        case = bench.unpacked(reduced.case)
        told(attempt(bench.screen.alarm, case, gradients=reduced.key.phase == "backward") or None)

    def _bench(self, at_risk: Callable[[Risk | None], None], *, confirming: bool = False) -> Bench:
        search, converter = self._search, self._search.converter()
        screen = Screen(converter, search.settings.device, at_risk, confirming)
        return Bench(screen, search.calls(), framework_sources(converter), self._source, self._draws)


def _crash(case: Case, risk: Risk) -> _Raised:
    return _Raised(Key(function_of(risk.op), risk.phase, FAILURE, features(case)), _CRASH)


def _test_of(alarm: Alarm) -> tuple[str, str, str]:
    return function_of(alarm.call.place.op), phase_of(alarm), _fault_of(alarm)


def _fault_of(alarm: Alarm) -> str:
    if isinstance(alarm, Inconsistent) and isinstance(alarm.found, Failed) and not alarm.found.crashed:
        return f"{alarm.fault} with an error: {alarm.found.words}"
    return alarm.fault
