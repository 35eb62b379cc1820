"""The worker's part of a search: screen one source's cases, reduce each alarm, and confirm it in a fresh process."""

import gc
import os
import random
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.converter import Converter
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.registry import load_converter
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.failures import user_error
from onnxdiff.searching.cases import Case, Seed, environment, function_of
from onnxdiff.searching.forking import Ended, Limits, Tell, forked
from onnxdiff.searching.mutations import Context, Mutation, mutated
from onnxdiff.searching.plans import Plan, plans_for
from onnxdiff.searching.screen import Alarm, Risk, Screen, phase_of
from onnxdiff.searching.seeds import Source, framework_sources, model_sources, other_converters
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.single.invariants import Inconsistent, fault_of

Key = tuple[str, str, str]
"""What tells one defect from another: the function, the phase and the fault."""

_MOST_CRASHES = 8
_MOST_TRIES = 2
_CRASH = fault_of("crash")
_ENOUGH_ELEMENTS = 20_000
_SECONDS_TO_IMPORT = 120
_PARTNERS, _PARTNERS_OF_A_MODEL = 2, 8


@dataclass(frozen=True)
class Defect:
    key: Key
    witness: Alarm
    origin: str
    changes: tuple[str, ...]
    """The mutations that it needs, in words."""


@dataclass
class Visited:
    valid: Counter[Place] = field(default_factory=Counter)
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


_HELD = ExitStack()
_searches: list["_Search"] = []


def start(settings: Settings, side: LocalSide | None) -> tuple[list[Place], dict[str, str]]:
    """A job for the worker. Gives each source's place, and the environment."""
    search = _Search(settings, side)
    _searches.append(search)
    if settings.device == "cpu":
        # A copy of a process cannot use a GPU that a library has touched. So for a GPU each copy imports them anew.
        search.sources()
        gc.freeze()
    ended = search.forked(lambda tell: tell(search.described()))
    if not ended.told:
        raise OnnxdiffError(f"The search could not start on {settings.device}. --verbose shows why.")
    return ended.told[-1]


def visit(source: int, draws: str, known: Collection[Key], side: LocalSide | None) -> Visited:
    """A job for the worker. `draws` seeds all choices, and the defects in `known` are not looked at again."""
    return _Visit(_searches[-1], source, draws).run(set(known))


class _Search:
    def __init__(self, settings: Settings, side: LocalSide | None) -> None:
        self.settings, self.side = settings, side
        self.converter: Callable[[], Converter] = cache(self._converter)
        self.sources: Callable[[], list[Source]] = cache(self._sources)

    def _converter(self) -> Converter:
        if self.side:
            return self.side.converter
        converter = load_converter(self.settings.framework or "")
        _HELD.enter_context(converter.prepare())
        return converter

    def _sources(self) -> list[Source]:
        examples = framework_sources(self.converter())
        environment(self.converter(), self.settings.device)
        if self.side is None:
            return examples
        try:
            return model_sources(self.side, self.settings.inputs)
        except Exception as error:
            raise user_error(f"The model fails on its input ({self.settings.inputs})", error, "") from error

    def described(self) -> tuple[list[Place], dict[str, str]]:
        converter, device = self.converter(), self.settings.device
        converter.to_tensor(np.zeros(1, np.float32), device)
        return [source.place for source in self.sources()], dict(environment(converter, device))

    def forked(self, work: Callable[[Tell], object]) -> Ended:
        def prepared(tell: Tell) -> None:
            self.sources()
            os.chdir(self.settings.scratch)
            warnings.simplefilter("ignore")
            np.seterr(all="ignore")
            work(tell)

        limits = self.settings.limits
        return forked(
            prepared, limits if self.settings.device == "cpu" else replace(limits, seconds=_SECONDS_TO_IMPORT)
        )


class _Visit:
    """Its public method runs in the worker, and those that take `tell` in a copy of that."""

    def __init__(self, search: _Search, source: int, draws: str) -> None:
        self._search, self._source, self._draws = search, source, draws
        self._with_partners = True

    def run(self, known: set[Key]) -> Visited:
        visited, tries = Visited(), Counter[Key]()
        for plan, key in self._alarms(visited):
            if key not in known and tries[key] < _MOST_TRIES:
                tries[key] += 1
                if defect := self._confirmed(self._reduced(plan, key), key):
                    visited.defects.append(defect)
                    known.add(key)
        return visited

    def _alarms(self, visited: Visited) -> Iterator[tuple[Plan, Key]]:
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
                    case ("risk", key):
                        risk = key
                    case ("valid", place, key) if began:
                        visited.valid[place] += 1
                        if key:
                            yield began.plan, key
            if ended.finished or not (began or self._with_partners):
                return
            if began is None:
                self._with_partners = False  # It may have been their examples that crashed.
                continue
            if ended.crash and risk:
                yield began.plan, risk
            elif not began.plan.mutations:
                broken.add(began.plan.seed)
            first = began.index + 1

    def _reduced(self, plan: Plan, key: Key) -> Plan:
        if key[2] == _CRASH:
            return _undone(plan, lambda simpler: self._confirmed(simpler, key) is not None)
        simpler = [x for x in self._search.forked(partial(self._reduce, plan, key)).told if isinstance(x, Plan)]
        return simpler[-1] if simpler else plan

    def _confirmed(self, plan: Plan, key: Key) -> Defect | None:
        ended = self._search.forked(partial(self._confirm, plan))
        defect = ended.told[-1] if ended.told else None
        if not isinstance(defect, Defect) or defect.key != key:
            return None
        if not (isinstance(defect.witness, Inconsistent) and defect.witness.test == "crash"):
            return defect
        failure = Failed(f"The process ended with: {ended.crash}", crashed=True)
        return replace(defect, witness=replace(defect.witness, found=failure)) if ended.crash else None

    def _screen_all(self, first: int, broken: Collection[int], tell: Tell) -> None:
        bench = self._bench(lambda risk: tell(("risk", risk and (function_of(risk.op), risk.phase, _CRASH))))
        plans = plans_for(bench.seeds, random.Random(self._draws), of_model=self._search.side is not None)
        for index, planned in enumerate(plans):
            if index >= first and (plan := bench.on_valid_seed(planned, broken)):
                tell(_Began(index, plan))
                if outcome := attempt(bench.screened, plan):
                    case, alarm = outcome
                    tell(("valid", case.seed.place, alarm and _key(alarm)))

    def _reduce(self, plan: Plan, key: Key, tell: Tell) -> None:
        bench = self._bench(lambda risk: None)

        def shows(simpler: Plan) -> bool:
            outcome = attempt(bench.screened, simpler)
            if same := bool(outcome and outcome[1] and _key(outcome[1]) == key):
                tell(simpler)
            return same

        if shows(plan):
            bench.shrunk(_undone(plan, shows), shows, 0)

    def _confirm(self, plan: Plan, tell: Tell) -> None:
        def told(alarm: Alarm | None) -> None:
            if alarm is None or case is None:
                return tell(None)
            # What is left of the side is plain data, which is enough for a finding and a reproducer.
            bare: Any = replace(alarm, side=replace(alarm.side, replay=None, differentiate=None))
            tell(Defect(_key(alarm), bare, self._search.sources()[self._source].origin, case.changes))

        bench = self._bench(lambda risk: told(risk.witness() if risk else None), confirming=True)
        if case := attempt(bench.case, plan) or None:
            told(attempt(bench.screen.alarm, case, gradients=True) or None)

    def _bench(self, at_risk: Callable[[Risk | None], None], *, confirming: bool = False) -> "_Bench":
        search, converter = self._search, self._search.converter()
        draws = random.Random(f"seeds {self._draws}")

        def seeds_of(source: Source) -> list[Seed]:
            number = draws.getrandbits(31)
            random.seed(number)
            np.random.seed(number)
            for each in (converter, *other_converters(converter)):
                if catalogue := each.catalogue():
                    catalogue.start(number)
            return source.seeds(draws)

        seeds, partners = seeds_of(search.sources()[self._source]), []
        if self._with_partners and seeds:
            count = _PARTNERS_OF_A_MODEL if search.side else _PARTNERS
            pool = draws.sample(framework_sources(converter), count) + (search.sources() if search.side else [])
            single = (x for source in pool for x in seeds_of(source)[:2] if len(x.operands) == 1 and not x.borrowed)
            partners = [seed for seed in single if not seed.operation.writes]
        screen = Screen(converter, search.settings.device, at_risk, confirming)
        return _Bench(seeds, screen, Context(screen.run, draws.sample(partners, len(partners))))


@dataclass
class _Bench:
    seeds: Sequence[Seed]
    screen: Screen
    context: Context
    _small: dict[int, Seed] = field(default_factory=dict)

    def case(self, plan: Plan) -> Case:
        return mutated(self._seed(plan.seed), plan.mutations, self.context)

    def _seed(self, index: int) -> Seed:
        if index not in self._small:
            # A model's calls are far larger than a test needs. This stands in while smaller forms are tried.
            seed = self._small[index] = self.seeds[index]
            fitting = self.shrunk(Plan(index), self._runs, _ENOUGH_ELEMENTS)
            self._small[index] = replace(seed, operands=self.case(fitting).operands)
        return self._small[index]

    def on_valid_seed(self, plan: Plan, broken: Collection[int]) -> Plan | None:
        """Many borrowed seeds are not valid. Their mutations go to the largest valid one instead."""
        if not plan.mutations:
            return None if plan.seed in broken else plan
        usable = [at for at in range(len(self.seeds)) if at not in broken and self.screen.is_valid(self._seed(at))]
        if plan.seed in usable:
            return plan
        sizes = {at: (len(self.seeds[at].operands), self.seeds[at].operands[0].array.size) for at in usable}
        return replace(plan, seed=max(sizes, key=sizes.__getitem__)) if sizes else None

    def screened(self, plan: Plan) -> tuple[Case, Alarm | None]:
        case = self.case(plan)
        return case, self.screen.alarm(case, gradients=plan.gradients)

    def shrunk(self, plan: Plan, accepts: Callable[[Plan], bool], enough: int) -> Plan:
        """Halve the axes, the longest first, while that is accepted. It comes before the views, which it would undo."""
        refused: set[int] = set()
        while True:
            arrays = self.case(plan).arrays
            size = max({n for x in arrays for n in x.shape} - refused, default=0)
            if size <= 2 or sum(x.size for x in arrays) <= enough:
                return plan
            at = next((i for i, x in enumerate(plan.mutations) if x.kind == "view"), len(plan.mutations))
            smaller = replace(plan, mutations=(*plan.mutations[:at], Mutation("smaller", size), *plan.mutations[at:]))
            if accepts(smaller):
                plan = smaller
            else:
                refused.add(size)

    def _runs(self, plan: Plan) -> bool:
        return not self.screen.run(self.case(plan)).failure


def _undone(plan: Plan, shows: Callable[[Plan], bool]) -> Plan:
    """Without each mutation that the alarm does not need."""
    for mutation in reversed(plan.mutations):
        simpler = replace(plan, mutations=tuple(each for each in plan.mutations if each is not mutation))
        if shows(simpler):
            plan = simpler
    return plan


def _key(alarm: Alarm) -> Key:
    return function_of(alarm.call.place.op), phase_of(alarm), alarm.fault
