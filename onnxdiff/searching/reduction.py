"""Reduce an alarm to one small call: undo mutations, find what it needs, then shrink its sizes and round its values."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pkgutil import resolve_name

import numpy as np

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter
from onnxdiff.core.layout import Shape
from onnxdiff.core.operations import is_layer
from onnxdiff.searching.cases import Case, Operand
from onnxdiff.searching.defects import CONDITIONS, other_arguments, with_values
from onnxdiff.searching.plans import Plan
from onnxdiff.searching.resizing import shrunk, to_the_least

Shows = Callable[[Callable[[], Case]], bool]
"""Whether the case raises the same alarm. It gets a function, since making a case can crash too."""

_MOST_SIZES = 40
_MOST_DECIMALS = 7


def undone(plan: Plan, case_of: Callable[[Plan], Case], shows: Shows) -> Plan:
    """Without each mutation that the alarm does not need. One may have been needed only by another."""
    before = None
    while plan != before:
        before = plan
        for at in reversed(range(len(plan.mutations))):
            simpler = replace(plan, mutations=plan.mutations[:at] + plan.mutations[at + 1 :])
            if shows(partial(case_of, simpler)):
                plan = simpler
    return plan


def needs_of(case: Case, shows: Shows) -> tuple[Case, list[str]]:
    """The conditions without which the alarm goes. A view or a frozen operand may also come from the seed."""
    needs = other_arguments(case)
    for condition in CONDITIONS:
        if not condition.holds(case):
            continue
        if not shows(partial(condition.without, case)):
            needs.append(condition.name)
        elif condition.simplifies:
            case = condition.without(case)
    return case, needs


def smallest(case: Case, shows: Shows, keep: Callable[[Case], object]) -> None:
    """`keep` is told each smaller case that still shows the alarm."""

    def accepts(smaller: Case) -> bool:
        if accepted := shows(lambda: smaller):
            keep(smaller)
        return accepted

    views = [at for at, operand in enumerate(case.operands) if operand.strides]
    for at in views if len(views) > 1 else ():
        dense = _with_operands(case, {at: Operand(case.arrays[at], case.operands[at].trained)})
        case = dense if accepts(dense) else case
    tries = count()
    case = shrunk(case, to_the_least, lambda smaller: next(tries) < _MOST_SIZES and accepts(smaller))
    any(map(accepts, _rounded(case)))


def fits_its_layer(converter: Converter, case: Case) -> bool:
    """Whether a layer built with the case's arguments has weights of the case's shapes. Its kernel may take others."""
    operation, roles = case.seed.operation, case.seed.operation.roles
    before, after = ([x.array.shape for x in each.operands] for each in (case.seed, case))
    if not is_layer(operation.name) or (before[1:] == after[1:] and not case.overrides):
        return True
    usual = _weight_shapes(converter, operation.name, operation.arguments)
    built = _weight_shapes(converter, operation.name, {**operation.arguments, **case.overrides})
    weights = [at for at, role in enumerate(roles) if usual.get(role) == before[at]]
    return all(built.get(roles[at]) == after[at] for at in weights)


def _weight_shapes(converter: Converter, op: str, arguments: Arguments) -> dict[str, Shape]:
    with suppress(Exception):  # The constructor refuses these arguments.
        kind = resolve_name(op)
        layer = kind(**{name: arguments[name] for name in inspect.signature(kind).parameters if name in arguments})
        return {name: converter.traits(x).shape for name, x in converter.parameters(layer).items()}
    return {}


def _rounded(case: Case) -> Iterator[Case]:
    for more in (0, 2):
        arrays = {at: case.arrays[at].astype(np.float64) for at in case.floats}
        short = {at: with_values(case.operands[at], x.round(_decimals(x) + more)) for at, x in arrays.items()}
        yield _with_operands(case, short)


def _decimals(x: np.ndarray) -> int:
    """The fewest that make no new zero or tie, where many functions have no derivative."""
    distinct = np.unique(np.append(x, 0))
    fitting = (each for each in range(1, _MOST_DECIMALS) if np.unique(distinct.round(each)).size == distinct.size)
    return next(fitting, _MOST_DECIMALS)


def _with_operands(case: Case, operands: dict[int, Operand]) -> Case:
    return replace(case, operands=tuple(operands.get(at, each) for at, each in enumerate(case.operands)))
