"""The ways to change a case. Each takes a number that picks among its options, and knows no operator."""

import inspect
import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pkgutil import resolve_name
from typing import Any, TypeVar

import numpy as np

from onnxdiff.core.arguments import IRRELEVANT
from onnxdiff.core.arrays import is_float
from onnxdiff.core.layout import dense_strides
from onnxdiff.core.operations import short_name
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.gradient_audit import is_given
from onnxdiff.searching.cases import Case, Operand, Run, Seed

T = TypeVar("T")
LAYOUTS = ("transposed", "stepped", "offset", "cropped", "expanded")
VALUES = ("zeros in", "large values in", "ties in", "a NaN in", "only zeros in", "small values in", "the negative of")
_OUT_OF_RANGE = ("large values in", "the negative of")
_DTYPES = ("float64", "float32", "float16", "int64", "int32", "complex64")
_SIZES = (0, 1, 2, 16, 17)
"""The last two fill vector registers, with and without an element left over. Kernels take other paths for those."""
_MOST_GROWING = 2
COUNTING = re.compile(r"index|indices|shape|offset")
"""The roles that stay integers."""
_FIXED = IRRELEVANT | {"index", "stop_gradient", "training", "train", "seed"}


@dataclass(frozen=True)
class Mutation:
    kind: str
    draw: int


@dataclass(frozen=True)
class Context:
    run: Callable[[Case], Run]
    partners: Sequence[Seed]
    """Other calls with one operand, for chains."""


def mutated(seed: Seed, mutations: Sequence[Mutation], context: Context) -> Case:
    """Raises `NotEvaluable` if one of them has nothing to change."""
    case = Case(seed, seed.operands)
    with np.errstate(all="ignore"):
        for each in mutations:
            case = _KINDS[each.kind](case, each.draw, context)
    return case


def _pick(options: Sequence[T], draw: int) -> T:
    """Consecutive draws go through all the options."""
    if not options:
        raise NotEvaluable("this mutation has nothing to change")
    return options[draw % len(options)]


def _role(case: Case, position: int) -> str:
    return case.seed.operation.roles[position]


def _with_array(operand: Operand, array: np.ndarray) -> Operand:
    array = np.asarray(array, order="C")
    kept = replace(operand, array=array, trained=operand.trained and is_float(array.dtype))
    return (
        kept
        if array.shape == operand.array.shape and 0 not in (operand.strides or ())
        else Operand(array, kept.trained)
    )


def _ordinary(case: Case, draw: int, context: Context) -> Case:
    """Examples are full of ones and of whole numbers, which hide faults. The signs and the range are kept."""
    values, new = np.random.default_rng(draw), {}
    for at in case.floats:
        x = case.operands[at].array
        if (x < 0).any():
            fresh = values.standard_normal(x.shape) * np.clip(np.abs(x).max() / 2, 0.3, 2)
        else:
            fresh = values.uniform(0.05, 0.95, x.shape) * (1 if (x <= 1).all() else 4) + (x >= 1).all() * (x > 1).any()
        new[at] = _with_array(case.operands[at], np.asarray(fresh, x.dtype))
    return (
        case.changed("other ordinary values", new, doubt=1) if new else _dtype(case, _DTYPES.index("float32"), context)
    )


def _frozen(case: Case, draw: int, context: Context) -> Case:
    floats = case.floats if len(case.floats) > 1 else []
    choices = [*({*floats} - {at} for at in floats), *({at} for at in floats if len(floats) > 2), {*floats}]
    trained = _pick([each for each in choices if each], draw)
    words = f"only {', '.join(_role(case, at) for at in sorted(trained))} trained"
    return case.changed(words, {at: replace(case.operands[at], trained=at in trained) for at in floats})


def _view(case: Case, draw: int, context: Context) -> Case:
    arrays, operation = case.arrays, case.seed.operation
    written = {*operation.writes, *(at for at, role in enumerate(operation.roles) if is_given(role))}
    options = [
        (layout, at)
        for layout, at in product(LAYOUTS, range(len(arrays)))
        if arrays[at].size
        and sum(n > 1 for n in arrays[at].shape) >= {"offset": 0, "transposed": 2, "cropped": 2}.get(layout, 1)
        if arrays[at].ndim and not (layout == "expanded" and (at in written or not is_float(arrays[at].dtype)))
    ]
    layout, at = _pick(options, draw)
    array, strides, offset = arrays[at], dense_strides(arrays[at].shape), 0
    match layout:
        case "transposed":
            strides = dense_strides(array.shape[::-1])[::-1]
        case "stepped":
            strides = tuple(2 * each for each in strides)
        case "offset":
            offset = strides[0]
        case "cropped":
            strides = dense_strides(tuple(n + 1 for n in array.shape))
        case "expanded":
            axis = next(axis for axis, n in enumerate(array.shape) if n > 1)
            array = array.take([0] * array.shape[axis], axis)
            inner = dense_strides((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
            strides = (*inner[:axis], 0, *inner[axis + 1 :])
    operand = Operand(array, case.operands[at].trained, strides, offset)
    return case.changed(f"{_role(case, at)} as a view ({layout})", {at: operand})


def _values(case: Case, draw: int, context: Context) -> Case:
    options = [(at, kind) for at, kind in product(case.floats, VALUES) if case.arrays[at].size]
    # Labels and variances have a range.
    at, kind = _pick([(at, x) for at, x in options if x not in _OUT_OF_RANGE or not is_given(_role(case, at))], draw)
    values, x = np.random.default_rng(draw), np.array(case.arrays[at])
    some = values.permutation(x.size)[: (x.size + 2) // 3]
    match kind:
        case "zeros in":
            x.flat[some] = 0
        case "large values in":
            x.flat[some] = values.uniform(95, 130, some.shape) * np.resize([-1, 1] if draw % 3 else [1, -1], some.shape)
        case "ties in":
            x.flat[some] = x.max()
        case "a NaN in":
            x.flat[some[0]] = np.nan
        case "only zeros in":
            x[...] = 0
        case "small values in":
            x *= 1e-3
        case "the negative of":
            x *= -1
    return case.changed(f"{kind} {_role(case, at)}", {at: _with_array(case.operands[at], x)}, doubt=1)


def _resized(operand: Operand, axes: Sequence[int], size: int) -> Operand:
    x = operand.array
    for axis in axes:
        if x.shape[axis] == 0:
            raise NotEvaluable("an empty axis has no values to repeat")
        x = x.take(np.arange(size), axis, mode="wrap")
    if x.size > operand.array.size and is_float(x.dtype):  # Repeated values would be ties.
        x = (x * np.random.default_rng(size).uniform(0.7, 1, x.shape)).astype(x.dtype)
    return _with_array(operand, x)


def _all_of_size(case: Case, old: int, new: int) -> dict[int, Operand]:
    axes = [[axis for axis, n in enumerate(x.shape) if n == old] for x in case.arrays]
    # A kernel's paths follow its last axes, and five axes of 17 would have a million elements.
    axes = [each[-_MOST_GROWING:] if new > old else each for each in axes]
    return {at: _resized(case.operands[at], each, new) for at, each in enumerate(axes) if each}


def _with_size(case: Case, old: int, new: int) -> Case:
    doubt = 1 if len(case.floats) == len(case.operands) else 2
    return case.changed(f"size {old} made {new}", _all_of_size(case, old, new), doubt)


def _size(case: Case, draw: int, context: Context) -> Case:
    """Axes of one size may belong together, so the other operands follow: wholly, in one axis, or not at all."""
    draws = random.Random(draw)
    at, axis = _pick([(at, axis) for at, x in enumerate(case.arrays) for axis in range(x.ndim)], draws.getrandbits(16))
    old = case.arrays[at].shape[axis]
    new = _pick([each for each in (0, *_SIZES) if each != old], draw)
    if draws.random() < 0.35:
        return _with_size(case, old, new)
    changed = {at: _resized(case.operands[at], [axis], new)}
    for other, x in enumerate(case.arrays):
        if other != at and (axes := [i for i, n in enumerate(x.shape) if n == old]) and draws.random() < 0.6:
            changed[other] = _resized(case.operands[other], [draws.choice(axes)], new)
    return case.changed(f"axis {axis} of {_role(case, at)} of size {new}", changed, 2)


def _rank(case: Case, draw: int, context: Context) -> Case:
    every = list(range(len(case.operands)))
    groups = [every, *([at] for at in every if len(every) > 1)]
    chosen, form = _pick(list(product(groups, ("no axis", "one element", "one axis less", "one axis more"))), draw)
    changed = {}
    for at in chosen:
        x = case.arrays[at]
        if x.size and x.ndim:
            forms = {"no axis": x.flat[0], "one element": x.flat[:1], "one axis less": x[0], "one axis more": x[None]}
            changed[at] = _with_array(case.operands[at], forms[form])
        elif x.size and form in ("one element", "one axis more"):
            changed[at] = _with_array(case.operands[at], x[None])
    who = _role(case, chosen[0]) if len(chosen) == 1 else "each operand"
    return case.changed(
        f"{who} with {form}", _pick([changed] * bool(changed), 0), 1 if chosen == case.floats == every else 2
    )


def _longer(case: Case, draw: int, context: Context) -> Case:
    old, new = _pick(case.arrays[0].shape[-1:], draw), _pick(_SIZES[-2:], draw)
    return _with_size(case, old, new)


def _dtype(case: Case, draw: int, context: Context) -> Case:
    old, new = case.arrays[0].dtype, np.dtype(_pick(_DTYPES, draw))
    if old == new or old.kind in "bc":
        raise NotEvaluable("this mutation has nothing to change")
    alike = [at for at, x in enumerate(case.arrays) if x.dtype == old]
    if new.kind != "i":
        alike = [at for at in alike if not COUNTING.search(_role(case, at))]
    changed = {at: replace(case.operands[at], array=case.arrays[at].astype(new), trained=is_float(new)) for at in alike}
    return case.changed(f"{new} in place of {old}", changed, 1)


def _argument(case: Case, draw: int, context: Context) -> Case:
    op, arguments = case.seed.place.op, case.seed.operation.arguments
    options = [(name, new) for name, old in arguments.items() if name not in _FIXED for new in _instead(op, name, old)]
    name, new = _pick(random.Random(0).sample(options, len(options)), draw)
    changed = case.changed(f"{name}={new!r}", {}, 1 if isinstance(new, bool | str | float) else 2)
    return replace(changed, overrides={**case.overrides, name: new})


def _instead(op: str, name: str, old: Any) -> list[Any]:
    match old:
        case bool():
            return [not old] * 2
        case int():
            return sorted({0, 1, -1, old - 1, old + 1} - {old})
        case float():
            return sorted({old / 2 or 0.25, old * 2 or 0.5, 1.0} - {old})
        case str():
            return [each for each in _documented(op, name) if each != old]
        case [int(), *_] if all(type(each) is int for each in old):
            return [new for new in ([*old[:-1], old[-1] + 1], [old[0] + 1, *old[1:]], old[::-1]) if new != old]
        case None if name in ("axis", "dim"):
            return [0, -1]
    return []


@cache
def _documented(op: str, name: str) -> list[str]:
    """The quoted words in what the docstring says of this argument."""
    with suppress(ValueError, ImportError, AttributeError):
        entry = re.search(rf"^( *){name} ?[(:].*(\n\1 .*)*", inspect.getdoc(resolve_name(op)) or "", re.MULTILINE)
        return sorted(set(re.findall(r"""['"]([A-Za-z]\w*)['"]""", entry[0]))) if entry else []
    return []


def _on_operand(partner: Seed, operand: Operand) -> Case:
    return Case(partner, (operand,), doubt=1)


def _chain(case: Case, draw: int, context: Context) -> Case:
    """Insert another call before this one. Its result comes with the strides that the framework gave it."""
    partner, at = _pick(list(product(context.partners, case.floats)), draw)
    run = context.run(_on_operand(partner, case.operands[at]))
    if run.fails or run.results[0].dtype != case.arrays[at].dtype or not np.isfinite(run.results[0]).all():
        raise NotEvaluable("the call before it gives no operand")
    result, traits = run.results[0], run.step.results[0]
    operand = Operand(result, case.operands[at].trained, traits.strides, traits.offset)
    words = f"{_role(case, at)} from {short_name(partner.place.op)}"
    return case.changed(words, {at: operand}, 1 if result.shape == case.arrays[at].shape else 2)


_KINDS: dict[str, Callable[[Case, int, Context], Case]] = {
    "ordinary": _ordinary,
    "frozen": _frozen,
    "view": _view,
    "values": _values,
    "size": _size,
    "rank": _rank,
    "longer": _longer,
    "dtype": _dtype,
    "argument": _argument,
    "chain": _chain,
}
