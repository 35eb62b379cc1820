"""Make the cases of one turn, inside a copy of the worker. Nothing runs until a case needs it."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Tensor
from onnxdiff.errors import NotEvaluable
from onnxdiff.searching import layers
from onnxdiff.searching.cases import Case, Seed
from onnxdiff.searching.layers import Flow, ModelCall
from onnxdiff.searching.mutations import Context, mutated
from onnxdiff.searching.plans import Plan
from onnxdiff.searching.resizing import down_to, shrunk
from onnxdiff.searching.screen import Screen
from onnxdiff.searching.seeds import Source, other_converters
from onnxdiff.verify.experiment import attempt

_ENOUGH_ELEMENTS = 20_000
_PARTNERS = 2
_LOOKS_FOR_A_LAYER = 6


@dataclass(frozen=True)
class Packed:
    """A case as plain data, so that another process can run it with no mutation and no other case before it."""

    source: int
    index: int
    cut: Case | None
    """How its seed was cut down. This and `case` hold no seed."""
    case: Case
    results: Sequence[np.ndarray]
    """What its seed gives."""

    def holding(self, case: Case) -> "Packed":
        """Another case of the same seed."""
        return replace(self, case=_without_seed(case))


class Bench:
    def __init__(
        self, screen: Screen, calls: Sequence[ModelCall], examples: Sequence[Source], source: int, draws: str
    ) -> None:
        """`source` counts through a model's `calls`, and then through the framework's `examples`."""
        self.screen, self._calls, self._source, self._draws = screen, calls, source, draws
        self._sources: list[Source] = [*calls, *examples]
        self._whole: dict[int, list[Seed]] = {}
        self._small: dict[tuple[int, int], Seed] = {}
        self._origins: dict[Seed, tuple[int, int, Case | None]] = {}

    @property
    def seeds(self) -> list[Seed]:
        return self._seeds_of(self._source)

    @property
    def origin(self) -> str:
        return self._sources[self._source].origin

    def source_of(self, case: Case) -> int:
        return self._origins[case.seed][0]

    def case(self, plan: Plan) -> Case:
        own = [each for each in plan.mutations if each.kind not in layers.KINDS]
        partners = self._partners if any(each.kind == "chain" for each in own) else []
        case = mutated(self._seed(self._source, plan.seed), own, Context(self.screen.run, partners))
        flow = Flow(self._calls, partial(self._seed, index=0), self._layer, self.screen.run)
        return flow.through(self._source, case, [each for each in plan.mutations if each.kind in layers.KINDS])

    def on_valid_seed(self, plan: Plan, broken: Collection[int]) -> Plan | None:
        """Many borrowed seeds are not valid. Their mutations go to the largest valid one instead."""
        if not plan.mutations:
            return None if plan.seed in broken else plan
        seeds = self.seeds
        usable = [x for x in range(len(seeds)) if x not in broken and self.screen.is_valid(self._seed(self._source, x))]
        if plan.seed in usable:
            return plan
        sizes = {at: (len(seeds[at].operands), seeds[at].operands[0].array.size) for at in usable}
        return replace(plan, seed=max(sizes, key=sizes.__getitem__)) if sizes else None

    def packed(self, case: Case) -> Packed:
        source, index, cut = self._origins[case.seed]
        results = self.screen.run(Case(case.seed, case.seed.operands)).results
        return Packed(source, index, cut and _without_seed(cut), _without_seed(case), results)

    def unpacked(self, packed: Packed) -> Case:
        seed = self._seeds_of(packed.source)[packed.index]
        if packed.cut:
            seed = _as_seed(replace(packed.cut, seed=seed))
        self.screen.meet(seed, packed.results)
        return replace(packed.case, seed=seed)

    def _seeds_of(self, source: int) -> list[Seed]:
        """They depend on the turn's draws alone, and not on what ran before."""
        if source not in self._whole:
            draws, converter = random.Random(f"seeds {self._draws} {source}"), self.screen.converter
            number = draws.getrandbits(31)
            random.seed(number)
            np.random.seed(number)
            for each in (converter, *other_converters(converter)):
                if catalogue := each.catalogue():
                    catalogue.start(number)
            self._whole[source] = self._sources[source].seeds(draws)
        return self._whole[source]

    def _seed(self, source: int, index: int) -> Seed:
        if (source, index) not in self._small:
            if not (seeds := self._seeds_of(source)):
                raise NotEvaluable("it gives no seed")
            whole = Case(seeds[index], seeds[index].operands)
            cut = shrunk(whole, partial(down_to, _ENOUGH_ELEMENTS), self._runs)
            seed = self._small[source, index] = whole.seed if cut is whole else _as_seed(cut)
            self._origins[seed] = (source, index, None if cut is whole else cut)
        return self._small[source, index]

    def _runs(self, case: Case) -> bool:
        run = attempt(self.screen.run, case)
        return bool(run and not run.fails)

    @cached_property
    def _partners(self) -> list[Seed]:
        draws = random.Random(f"partners {self._draws}")
        pool = [*range(len(self._calls)), *draws.sample(range(len(self._calls), len(self._sources)), _PARTNERS)]
        found = [x for source in pool for x in self._seeds_of(source)[:2] if len(x.operands) == 1 and _is_partner(x)]
        return draws.sample(found, len(found))

    def _layer(self, draw: int) -> Seed:
        """Another call of the model, or one of the framework's layers from its example."""
        draws = random.Random(draw)
        own = range(len(self._calls))
        others = [at for at, x in enumerate(self._sources) if at not in own and ".nn." in x.place.op]
        for _ in range(_LOOKS_FOR_A_LAYER):
            source = draws.choice(others if others and draws.random() < 0.6 else own)
            for index, seed in enumerate(self._seeds_of(source)):
                if source != self._source and _is_partner(seed) and Case(seed, seed.operands).floats[:1] == [0]:
                    return self._seed(source, index)
        raise NotEvaluable("no other layer was found")


def _is_partner(seed: Seed) -> bool:
    return not (seed.borrowed or seed.operation.writes)


def _without_seed(case: Case) -> Case:
    return replace(case, seed=cast(Seed, None))


def _as_seed(case: Case) -> Seed:
    original, fixed = case.seed.operation, case.overrides

    def run(operands: Sequence[Tensor], overrides: Arguments) -> Any:
        return original.run(operands, {**fixed, **overrides})

    def spell(operands: Sequence[Any], overrides: Arguments) -> Any:
        return original.spell and original.spell(operands, {**fixed, **overrides})

    operation = replace(original, arguments={**original.arguments, **fixed}, run=run, spell=original.spell and spell)
    return replace(case.seed, operation=operation, operands=case.operands)
