"""Which cases to make of a source's seeds. That depends on the draws alone, so a search can be repeated."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from onnxdiff.searching.cases import Case, Seed
from onnxdiff.searching.mutations import LAYOUTS, VALUES, Mutation

_FOR_EACH_OPERAND = {"view": 4, "values": 9, "size": 8, "rank": 3}
_ONCE = {"values": 5, "dtype": 5, "argument": 10, "chain": 3}
_WITH_GRADIENTS = {"view": 0.4, "dtype": 0.4, "chain": 0.3, "size": 0.7, "argument": 0.7, "values": 0.7}
_OF_A_LAYER = {"replacement": 4, "insertion": 4, "argument": 3, "values": 2, "view": 1, "dtype": 1}
_FOLLOWING = 3
_MOST_OPERANDS = 3
_ENOUGH_ELEMENTS = 16
_SEEDS_FOR_VIEWS = 3
"""Which layout a kernel misreads often depends on its arguments, and a view without gradients is cheap."""
_SECOND = ("size", "size", "rank", "frozen", "frozen", "argument", "values")
_LAST = ("values", "view", "frozen")
"""These go last, since a change of size would undo them."""


@dataclass(frozen=True)
class Plan:
    seed: int
    """Its position among the source's."""
    mutations: tuple[Mutation, ...] = ()
    gradients: bool = True
    """Whether to test those too, which takes longer than all the other tests together."""


def plans_for(seeds: Sequence[Seed], draws: random.Random, *, of_model: bool) -> list[Plan]:
    """Each seed as it is, and then the options of each kind in turn, alone or with a second mutation."""
    plans = [Plan(index) for index in range(len(seeds))]
    if not seeds:
        return plans
    plans += _each_alone(seeds, draws)
    widths = [min(len(seed.operands), _MOST_OPERANDS + 1) for seed in seeds]
    width = min(max(widths), _MOST_OPERANDS)
    counts = {kind: width * count for kind, count in _FOR_EACH_OPERAND.items()}
    counts |= {kind: counts.get(kind, 0) + count for kind, count in _ONCE.items()}
    counts |= {"frozen": 7 * (max(widths) - 1)}
    share = 2 if all(seed.operation.writes for seed in seeds) else 1  # An in-place call shares all but its views.
    for kind, count in counts.items():
        first = draws.getrandbits(24)
        for draw in range(first, first + (count if kind == "view" else count // share)):
            [index] = draws.choices(range(len(seeds)), [each - 1 if kind == "frozen" else each for each in widths])
            mutations = [Mutation(kind, draw)]
            if kind == "frozen" and draw < first + count // 2:
                # These find the most, so each choice is tried once with nothing that could make the case invalid.
                plans.append(Plan(index, (Mutation("ordinary", draw), *mutations)))
                continue
            if kind in ("values", "frozen") and draws.random() < 0.4:
                # Vectorised code treats NaN and large values its own way, and a tiny sample has few gradients.
                mutations.append(Mutation("longer", draws.getrandbits(1)))
            elif draws.random() < 0.4:
                second = draws.choice([each for each in _SECOND if each != "frozen" or widths[index] > 1])
                mutations.append(Mutation(second, draws.getrandbits(24)))
            mutations.sort(key=lambda each: _LAST.index(each.kind) if each.kind in _LAST else -1)
            # Without floats, this makes floats of the integers, which few calls take.
            if draws.random() < (0.6 if Case(seeds[index], seeds[index].operands).floats else 0.3):
                mutations.insert(0, Mutation("ordinary", draws.getrandbits(24)))
            plans.append(Plan(index, tuple(mutations), draws.random() < _WITH_GRADIENTS.get(kind, 1)))
    return plans + _in_place(draws) if of_model else plans


def _each_alone(seeds: Sequence[Seed], draws: random.Random) -> list[Plan]:
    """Each kind of values and each layout of each operand, on the seeds with most to show. Chance would miss some."""
    cases = [Case(seed, seed.operands) for seed in seeds]
    fullness = [(len(x.floats), min(x.arrays[0].size, _ENOUGH_ELEMENTS), x.arrays[0].ndim) for x in cases]
    fullest = sorted(range(len(seeds)), key=fullness.__getitem__, reverse=True)
    first, floats = draws.getrandbits(24), min(len(cases[fullest[0]].floats), _MOST_OPERANDS)
    plans = [Plan(fullest[0], (Mutation("values", first + step),)) for step in range(len(VALUES) * floats)]
    for index in fullest[:_SEEDS_FOR_VIEWS]:
        count = len(LAYOUTS) * min(len(seeds[index].operands), _MOST_OPERANDS)
        plans += [Plan(index, (Mutation("view", first + step),), gradients=False) for step in range(count)]
    return plans


def _in_place(draws: random.Random) -> list[Plan]:
    """Mutate a layer where the model has it. Then each of the calls that its result reaches in turn is a case."""
    plans = []
    for kind, count in _OF_A_LAYER.items():
        first = draws.getrandbits(24)
        for draw in range(first, first + count):
            mutations: tuple[Mutation, ...] = (Mutation(kind, draw),)
            for _ in range(1 + _FOLLOWING):
                plans.append(Plan(0, mutations, draws.random() < _WITH_GRADIENTS["chain"]))
                mutations += (Mutation("next", draws.getrandbits(24)),)
    return plans
