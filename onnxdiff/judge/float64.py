"""Prove that a large gap is rounding: it must shrink when both sides run in float64.

Where a bound is wide, or the two recorded runs are visibly apart, agreement within the bound proves nothing. Those
regions run again with no bounds. A gap that is too small to count is carried on, until it vanishes or grows.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real
from onnxdiff.core.operations import short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import align_calls, place_of
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.sampling import element_sizes, typical_size

_LONGEST_PATH = 12
_MOST_TABLES = 4


@dataclass(frozen=True)
class Parting:
    """Where the two float64 runs differ."""

    region: Region
    origin: Region
    """Where the gap starts, which is earlier if it was too small to count there."""
    outcome: Outcome


def partings(
    models: ModelPair, agreeing: Iterable[int], suspects: Container[int], sound: Container[int], setup: Setup
) -> Iterator[Parting | tuple[int, str]]:
    """Also gives the index of each suspect that cannot be run in float64, with the reason."""
    carried: dict[tuple[SideName, int], Bounded] = {}
    paths: dict[int, set[int]] = {}
    for region in (models.regions[index] for index in sorted(agreeing)):
        path = {region.index}.union(*(paths.get(source, ()) for source in region.sources))
        if region.index not in suspects and len(path) == 1:
            continue
        try:
            [(_, a, b)] = models.through([region.index], replace(setup, values="float64", carried=carried))
            outcome = models.outcome(region, a, b)
            if not outcome.agrees and _is_native(models, region, path, (a, b), setup, region.index in sound):
                yield Parting(region, models.regions[min(path)], outcome)
            elif outcome.agrees and len(path) < _LONGEST_PATH and _is_more_than_constants(models, region, a, b):
                carried["a", region.index], carried["b", region.index], paths[region.index] = a, b, path
        except NotEvaluable as error:
            yield region.index, f"its gap could not be shown to be rounding: {error}"


def _is_more_than_constants(models: ModelPair, region: Region, a: Bounded, b: Bounded) -> bool:
    if not is_float(b.value.dtype):
        return False
    other = region.layout.to_a(b.value)
    size = np.minimum(element_sizes(other), tolerances.OUTSIZED * typical_size(other))
    return bool((gap(real(a.value), other) > tolerances.ORDINARY * models.unit(region) * size).any())


def _is_native(
    models: ModelPair, region: Region, path: set[int], wide: tuple[Bounded, Bounded], setup: Setup, sound: bool
) -> bool:
    """Whether the models have that gap too. In float32, adding -1e9 to a score leaves nothing of it."""
    try:
        *_, (_, a, b) = models.through(path, replace(setup, values="bare"))
        own, other = a.value, b.value
    except NotEvaluable:
        if not sound:
            raise
        own, other = (models.recorded(region, side) for side in SIDES)
    if not own.shape == wide[0].shape == region.layout.shape or not other.size == wide[1].value.size == own.size:
        return True
    native, precise = _gap(region, own, other), _gap(region, wide[0].value, wide[1].value)
    parted = precise > wide[0].radius + region.layout.to_a(wide[1].radius)
    stays = (native <= tolerances.SHRINKS * precise) & (precise <= tolerances.SHRINKS * native)
    return bool(parted.any() and stays[parted].mean() >= 1 / tolerances.SHRINKS)


def _gap(region: Region, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(gap(*(np.asarray(exact(x).widened().value) for x in (a, region.layout.to_a(b)))))


def narrow_table_finding(models: ModelPair, sound: Container[int], setup: Setup) -> Finding | None:
    """A 16-bit model holds its weights rounded, which is its dtype. A rounded table of frequencies ruins it."""
    tables = {key for side, key in models.recast if not models.sides[side].capture.values[key].requires_grad}
    starts: dict[int, frozenset[int]] = {}
    for region in models.regions if tables else ():
        own = {region.index} if not tables.isdisjoint(region.b.program.leaves) else set()
        starts[region.index] = frozenset(own.union(*(starts[source] for source in region.sources)))
        a, b = (models.recorded(region, side) for side in SIDES)
        if region.index not in sound or not (is_float(b.dtype) and starts[region.index]):
            continue
        if (apart := models.outcome(region, exact(a), exact(b)).relative) > tolerances.BEYOND_PRECISION:
            latest = sorted(starts[region.index], reverse=True)[:_MOST_TABLES]
            paths = (
                [index for index, behind in starts.items() if start in behind and index in sound] for start in latest
            )
            return next(filter(None, (_table_at(models, path, tables, apart, setup) for path in paths)), None)
    return None


def _table_at(models: ModelPair, path: Sequence[int], tables: set[str], apart: float, setup: Setup) -> Finding | None:
    """A finding if rounding the tables that the path starts with opens most of the gap at its end."""
    start = models.regions[path[0]]
    names = {side: [str(key) for key in start.subgraph(side).program.leaves if key in tables] for side in SIDES}
    try:
        *_, (end, a, b) = models.through(path, replace(setup, values="float64", own_dtype=[*names["a"], *names["b"]]))
    except NotEvaluable:
        return None
    outcome = models.outcome(end, a, b)
    narrow = [
        (s, x) for s in SIDES for x in names[s] if models.sides[s].capture.tensors[x].dtype == models.recast.get((s, x))
    ]
    if not narrow or outcome.relative * tolerances.SHRINKS < apart:
        return None
    side, name = narrow[0]
    shown = name.replace("input:", "input ")
    first, last = (
        align_calls(models, start if not start.is_input else end).suspects(),
        align_calls(models, end).suspects(),
    )
    where = short_name(call.place.op) if (call := last[0] or last[1]) else "the output"
    return Finding(
        "precision",
        sentence(
            f"{models.name(side)} holds {shown} in {models.recast[side, name]}. That rounding grows to "
            f"{outcome.relative:.2g} of the values' size in {where}, also when all else is computed in float64."
        ),
        place_of(first[0]),
        place_of(first[1]),
        side=side,
        fix=f"Keep {shown} in float32. Casting a whole model rounds its tables too.",
        evidence=outcome.evidence,
        region=(end if start.is_input else start).index,
    )
