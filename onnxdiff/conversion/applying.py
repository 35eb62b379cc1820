"""Apply a map to a checkpoint. Every key and shape is checked before any value is read."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import islice, product

import numpy as np

from onnxdiff.conversion.transforms import transformed
from onnxdiff.conversion.weight_map import Rule, WeightMap
from onnxdiff.core.text import counted, listed
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.limits import Refused

_VARIABLE = re.compile(r"\{([a-w])([+-]\d{1,9})?\}")
BRACE = "{{}"
"""Stands for a `{` that is part of a key."""
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Instance:
    """A rule with numbers for its variables."""

    rule: Rule
    numbers: Mapping[str, int]

    @property
    def to(self) -> str:
        return filled(self.rule.to, self.numbers)

    @property
    def sources(self) -> list[str]:
        return [filled(key, self.numbers) for key in self.rule.sources]

    def misfit(self, shapes: Shapes) -> str | None:
        for position, key in enumerate(self.sources):
            if key not in shapes:
                return f"it lacks {key}"
            if self.rule.shapes is not None and list(shapes[key]) != self.rule.shapes[position]:
                return f"{key} has the shape {list(shapes[key])}, and the map expects {self.rule.shapes[position]}"
        return None


def filled(pattern: str, numbers: Mapping[str, int]) -> str:
    return _VARIABLE.sub(lambda found: str(numbers[found[1]] + int(found[2] or 0)), pattern).replace(BRACE, "{")


def instances(rule: Rule, shapes: Shapes) -> list[Instance]:
    """Wherever the first source's name is found. A variable of `to` alone counts along that source's first axis."""
    bound = set(_variables(rule.sources[0]))
    free = sorted(set(_variables(rule.to)) - bound)
    if len(free) > 1 or not bound.issuperset(name for key in rule.sources for name in _variables(key)):
        raise Refused(f"the rule for {rule.to} has a variable that the first key of its `from` lacks")
    keys = shapes if bound else shapes.keys() & {filled(rule.sources[0], {})}
    return [
        Instance(rule, numbers | dict(zip(free, rest, strict=True)))
        for key in keys
        if (numbers := _numbers(rule.sources[0], key)) is not None
        for rest in product(*(range(sum(shapes[key][:1])) for _ in free))
    ]


def _depths(applied: Sequence[Instance]) -> dict[str, int]:
    """The highest number of each repeated layer, by its pattern in A, such as `h.{i}`."""
    highest: dict[str, int] = {}
    for each in applied:
        for layer, name in _layers(each.rule):
            highest[layer] = max(highest.get(layer, 0), each.numbers[name])
    return highest


def gaps(applied: Sequence[Instance]) -> Iterator[Instance]:
    """For each rule that skips one of the repeated layers, or ends before another rule does, the first such place."""
    highest, made = _depths(applied), {each.to for each in applied}
    for rule in {id(each.rule): each.rule for each in applied}.values():
        spans = {name: range(rule.first.get(name, 0), highest[layer] + 1) for layer, name in _layers(rule)}
        every = product(*(span[: len(made) + 1] for span in spans.values()))
        places = (Instance(rule, dict(zip(spans, numbers, strict=True))) for numbers in every)
        yield from islice((each for each in places if each.to not in made), 1)


def converted(weight_map: WeightMap, checkpoint: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A's checkpoint, not yet read. Raises `Refused`."""
    tensors, twins = _with_tied_names(weight_map.tied, checkpoint)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    applied = _applied(weight_map, shapes, twins)
    # Results of one source follow each other, so that it is read once.
    position, last = {key: number for number, key in enumerate(tensors)}, _LastRead()
    results: dict[str, LazyTensor] = {}
    for each in sorted(applied, key=lambda each: position[each.sources[0]]):
        if each.to in results:
            raise Refused(f"the map makes {each.to} twice")
        sources = [replace(tensors[key], read=partial(last.read, tensors[key])) for key in each.sources]
        try:
            results[each.to] = transformed(each.rule.transform, sources, each.numbers, name=each.to)
        except Refused as error:
            raise Refused(f"the transform for {each.to} cannot be used: {error}") from None
    for names in ([key for key in names if key in checkpoint] for names in weight_map.tied):
        if other := next((key for key in names[1:] if not _same(checkpoint[names[0]], checkpoint[key])), None):
            raise Refused(f"{names[0]} and {other} differ, and the map is for a model that ties them")
    return results


def known_keys(weight_map: WeightMap) -> re.Pattern[str]:
    """Matches every key of B that the map mentions."""
    return _any_of([*_held_keys(weight_map), *_sources(weight_map.stored)])


def as_held(weight_map: WeightMap, checkpoint: Mapping[str, LazyTensor], *, pretrained: bool) -> dict[str, LazyTensor]:
    """The checkpoint by the keys that B holds, if it has those that B's library stores. Raises `Refused`.

    Where both have the same keys, only `pretrained` tells them apart: it lies in a folder of the library.
    """
    held, sources = _any_of(_held_keys(weight_map)), _sources(weight_map.stored)
    stored = dict.fromkeys(filter(_any_of(sources).fullmatch, checkpoint))
    if all(held.fullmatch(filled(key, defaultdict(int))) for key in sources):
        is_stored = pretrained
    else:
        is_stored = not all(map(held.fullmatch, stored))
    if not (stored and is_stored):
        return dict(checkpoint)
    first = WeightMap.model_validate({"format": weight_map.format, "rule": weight_map.stored})
    made = converted(first, {key: checkpoint[key] for key in stored})
    rest = {key: tensor for key, tensor in checkpoint.items() if key not in stored}
    if twice := sorted(made.keys() & rest.keys()):
        raise Refused(f"it holds {twice[0]} twice, once under the name that its library stores")
    return made | rest


def _sources(rules: Sequence[Rule]) -> list[str]:
    return [key for rule in rules for key in rule.sources]


def _held_keys(weight_map: WeightMap) -> list[str]:
    return [*_sources(weight_map.rules), *weight_map.unused, *(key for keys in weight_map.tied for key in keys)]


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(_expression(pattern).pattern for pattern in dict.fromkeys(patterns)))


def _applied(weight_map: WeightMap, shapes: Shapes, twins: set[str]) -> list[Instance]:
    found = [(each, each.misfit(shapes)) for rule in weight_map.rules for each in instances(rule, shapes)]
    applied = [each for each, misfit in found if not misfit]
    used, working = {key for each in applied for key in each.sources}, Counter(id(each.rule) for each in applied)
    left = [key for key in shapes if key not in used and key not in twins]
    left = [key for key in left if all(_numbers(pattern, key) is None for pattern in weight_map.unused)]
    for each, misfit in found:
        # Another rule may be for the same name in other layers, with other shapes.
        if misfit and (each.sources[0] in left or id(each.rule) not in working):
            raise Refused(misfit)
    if left:
        raise Refused(
            f"the map does not cover {counted(len(left), 'key')}: {listed(left)}. Add a rule, or list it in `unused`"
        )
    if idle := [rule.sources[0] for rule in weight_map.rules if id(rule) not in working and rule.at_least != 0]:
        raise Refused(f"it lacks {listed(idle)}")
    for each in (each for each in gaps(applied) if each.rule.at_least is None):
        if misfit := each.misfit(shapes):
            raise Refused(f"{misfit}. If only some layers have it, give its rule `at_least`")
        raise Refused(f"{each.sources[0]} holds too few parts for {each.to}")
    for rule in (rule for rule in weight_map.rules if working[id(rule)] < (rule.at_least or 0)):
        raise Refused(f"it has {working[id(rule)]} of {rule.sources[0]}, and the map expects at least {rule.at_least}")
    return applied


def _with_tied_names(
    tied: Sequence[Sequence[str]], checkpoint: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], set[str]]:
    """The checkpoint with each tied tensor under the first of its names, and the other names."""
    tensors = dict(checkpoint)
    for names in tied:
        if held := next((key for key in names if key in checkpoint), None):
            tensors[names[0]] = checkpoint[held]
    return tensors, {key for names in tied for key in names[1:]}


def _same(first: LazyTensor, second: LazyTensor) -> bool:
    """By checksums, so that only one is in memory."""
    sums = (reduce(lambda crc, chunk: zlib.crc32(chunk, crc), each.chunks(), 0) for each in (first, second))
    return first.shape == second.shape and len(set(sums)) == 1


class _LastRead:
    def __init__(self) -> None:
        self._held: dict[LazyTensor, np.ndarray] = {}

    def read(self, tensor: LazyTensor) -> np.ndarray:
        if tensor not in self._held:
            self._held.clear()  # first, so that two are never in memory
            self._held[tensor] = tensor.read()
        return self._held[tensor]


def _layers(rule: Rule) -> list[tuple[str, str]]:
    """The repeated layers that it lies in, each with its variable."""
    return [(rule.to[: found.end()], found[1]) for found in _VARIABLE.finditer(rule.to)]


def _variables(pattern: str) -> list[str]:
    return [found[1] for found in _VARIABLE.finditer(pattern)]


@cache
def _expression(pattern: str) -> re.Pattern[str]:
    texts = (text.replace(BRACE, "{") for text in _VARIABLE.split(pattern)[::3])
    return re.compile(r"(\d{1,9})".join(map(re.escape, texts)))


def _numbers(pattern: str, key: str) -> dict[str, int] | None:
    if not (found := _expression(pattern).fullmatch(key)):
        return None
    places = zip(_VARIABLE.finditer(pattern), found.groups(), strict=True)
    numbers = {variable[1]: int(number) - int(variable[2] or 0) for variable, number in places}
    return numbers if filled(pattern, numbers) == key else None
