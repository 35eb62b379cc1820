"""Turn one formula for each key into a map in which repeated layers share a rule.

Formulas that differ only in their numbers form a group. Numbers that rise in step on both sides become a variable, and
other numbers split the group. A rule is kept only if, applied to this model, it gives exactly its group.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from onnxdiff.conversion.applying import BRACE, Instance, Shapes, gaps, instances
from onnxdiff.conversion.formulas import ANY_NUMBER, NUMBER, Formula, sources_of, transform_of
from onnxdiff.conversion.weight_map import FORMAT, Rule, WeightMap
from onnxdiff.storage.limits import Refused

_NAMES = "ijklmnopqrstuvw"
Group = Mapping[str, Formula]


def generalised(
    formulas: Group, shapes: Shapes, unused: Iterable[str], not_written: Iterable[str], tied: list[list[str]]
) -> WeightMap:
    """`shapes` has every key of B's checkpoint."""
    groups: dict[Hashable, dict[str, Formula]] = defaultdict(dict)
    for key, formula in formulas.items():
        sizes = tuple(shapes[source] for source in sources_of(formula))
        groups[NUMBER.sub(ANY_NUMBER, key), NUMBER.sub(ANY_NUMBER, formula), sizes][key] = formula
    rules = [rule for group in groups.values() for rule in _rules(group, shapes)]
    applied = [each for rule in rules for each in _fitting(rule, shapes)]
    counts = {id(each.rule): sum(x.rule is each.rule for x in applied) for each in gaps(applied)}
    rules = [rule.model_copy(update={"at_least": counts.get(id(rule))}) for rule in rules]
    lists = {"unused": _patterns(unused), "not_written": _patterns(not_written), "tied": tied}
    return WeightMap.model_validate({"format": FORMAT, "rule": rules, **lists})


def _rules(group: Group, shapes: Shapes) -> Iterator[Rule]:
    key, formula = next(iter(group.items()))
    rows = {to: [int(number) for text in (to, made) for number in NUMBER.findall(text)] for to, made in group.items()}
    first, own = rows[key], len(NUMBER.findall(key))
    steps = [tuple(row[column] - start for row in rows.values()) for column, start in enumerate(first)]
    shared = list(dict.fromkeys(step for step in steps[:own] if any(step) and step in steps[own:]))
    if fixed := [column for column, step in enumerate(steps) if any(step) and step not in shared]:
        yield from _split(group, {to: row[fixed[-1]] for to, row in rows.items()}, shapes)
        return
    # A variable counts as B does, so that A's key carries any offset.
    starts = {step: first[steps.index(step, own)] for step in shared}
    words = iter(
        f"{{{_NAMES[shared.index(step)]}{f'{start - starts[step]:+}'.removesuffix('+0')}}}" if any(step) else str(start)
        for start, step in zip(first, steps, strict=True)
    )
    to, pattern = (NUMBER.sub(lambda _: next(words), text.replace("{", BRACE)) for text in (key, formula))
    sizes = [list(shapes[source]) for source in sources_of(formula)]
    transform = re.sub("[{}]", "", transform_of(pattern))
    lowest = {name: low for name, step in zip(_NAMES, shared, strict=False) if (low := starts[step] + min(step))}
    fields = {"to": to, "from": sources_of(pattern), "shapes": sizes, "transform": transform, "first": lowest}
    rule = Rule.model_validate(fields)
    if not shared or {x.to: x.sources for x in _fitting(rule, shapes)} == {k: sources_of(f) for k, f in group.items()}:
        yield rule
    else:
        yield from _split(group, {to: row[steps.index(shared[-1])] for to, row in rows.items()}, shapes)


def _split(group: Group, numbers: Mapping[str, int], shapes: Shapes) -> Iterator[Rule]:
    for number in dict.fromkeys(numbers.values()):
        yield from _rules({key: formula for key, formula in group.items() if numbers[key] == number}, shapes)


def _fitting(rule: Rule, shapes: Shapes) -> Sequence[Instance]:
    try:
        return [each for each in instances(rule, shapes) if not each.misfit(shapes)]
    except Refused:
        return []


def _patterns(keys: Iterable[str]) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        groups[NUMBER.sub(ANY_NUMBER, key)].append(key)

    def pattern(group: list[str]) -> str:
        names, columns = iter(_NAMES), zip(*map(NUMBER.findall, group), strict=True)
        key = group[0].replace("{", BRACE)
        return NUMBER.sub(lambda found: f"{{{next(names)}}}" if len(set(next(columns))) > 1 else found[0], key)

    return [*map(pattern, groups.values())]
