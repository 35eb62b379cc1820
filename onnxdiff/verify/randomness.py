"""Compare random calls by their statistics. Different draws are never a finding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Agrees, Differs, Status
from onnxdiff.core.distributions import at_quantiles, is_known, quantiles
from onnxdiff.core.operations import label
from onnxdiff.core.program import without_dropout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.reference import tolerances
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.changes import OtherResults
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.random_masks import applied_masks, verify_masks
from onnxdiff.verify.region_claims import Unjudged
from onnxdiff.verify.witnesses import DrawsDiffer

_TELLING_DRAWS = 1024  # with fewer, only one operation with equal arguments is taken to agree


@dataclass(frozen=True)
class _Dropout:
    call: Call
    rate: float
    scale: float | None = None
    """What it multiplies the kept elements by, where the call is a dropout and nothing more."""
    dropped: np.ndarray | None = None


def draws_freely(region: Region) -> bool:
    """Whether the region has randomness other than dropout, which cannot be switched off."""
    return any(call.random and not without_dropout(call) for side in SIDES for call in region.subgraph(side).calls)


def verify_draws(plain: Experiment, region: Region) -> Status:
    """The claim about a region's random calls. Dropout is then switched off, and the rest is judged as usual."""
    if masks := applied_masks(plain.models, region):
        return verify_masks(plain, region, masks)
    if draws_freely(region):
        return _verify_distributions(plain, region)
    found = differing_dropout(plain, region)
    return Differs(found) if found else Agrees("the rates, scales and shapes of dropout are equal")


def _verify_distributions(plain: Experiment, region: Region) -> Status:
    models = plain.models
    drawing = {side: [call for call in region.subgraph(side).calls if call.random] for side in SIDES}
    calls = {side: _last(drawing[side] or region.subgraph(side).calls) for side in SIDES}
    for side in SIDES:
        if not drawing[opposite(side)]:
            if any(_draws(each, opposite(side)) and not _draws(each, side) for each in models.regions):
                return Unjudged("the two sides draw their random numbers in other ways")
            return Differs(DrawsDiffer(plain, region, "one side draws", calls, {side: drawing[side]}))
    for side in SIDES:
        computing = [call for call in models.computing(region, side) if "empty" not in label(call.place.op)]
        if computing != drawing[side][-1:]:
            return _verify_on_same_draws(plain, region, drawing)
    a, b = (models.recorded(region, side).astype(np.float64).ravel() for side in SIDES)
    moments = (a, (a - a.mean()) ** 2), (b, (b - b.mean()) ** 2)
    if a.size == b.size and all(map(_same_mean, *moments)) and _same_shape(a, b):
        known = all(is_known(call.place.op) for side in SIDES for call in drawing[side])
        if known or (a.size < _TELLING_DRAWS and not _same_call(models, region, drawing["a"][-1], drawing["b"][-1])):
            return _verify_on_same_draws(plain, region, drawing)
        return Agrees("the draws follow one distribution")
    figures = {side: (x.size, x.mean(), x.std()) for side, x in zip(SIDES, (a, b), strict=True)}
    return Differs(DrawsDiffer(plain, region, "distribution", calls, figures))


def _verify_on_same_draws(plain: Experiment, region: Region, drawing: Mapping[SideName, Sequence[Call]]) -> Status:
    """Each random call gives its distribution's values at the same quantiles on both sides."""
    graphs = plain.models.graphs
    sizes = [[graphs[side].size(call.outputs[0]) for call in drawing[side]] for side in SIDES]
    if len(sizes[0]) != len(sizes[1]) or not all(is_known(x.place.op) for side in SIDES for x in drawing[side]):
        return Unjudged("the two sides draw their random numbers in other ways")

    def agree(shares: Callable[[SideName, int, int], np.ndarray]) -> bool:
        def change(side: SideName, number: int, call: Call) -> OtherResults:
            value, tensors = graphs[side].capture.values[call.outputs[0]], graphs[side].capture.tensors
            operands = {role: tensors[name] for role, name in zip(call.roles, call.inputs, strict=False)}
            at = shares(side, value.size, number).reshape(value.shape)
            drawn = np.asarray(at_quantiles(call.place.op, {**call.arguments, **operands}, at), value.dtype)
            return OtherResults(side, call.index, lambda _: [drawn])

        changes = (change(side, number, call) for side in SIDES for number, call in enumerate(drawing[side]))
        return plain.changed(*changes).compare(region).agrees

    calls = {side: drawing[side][-1] for side in SIDES}
    if sorted(sizes[0]) != sorted(sizes[1]):
        if len(sizes[0]) > 1:
            return Unjudged("the two sides draw their random numbers in other ways")
        shapes = {side: graphs[side].shape(calls[side].outputs[0]) for side in SIDES}
        return Differs(DrawsDiffer(plain, region, "mask shape", calls, shapes))
    # One side may take the complement of a draw, or its negative, and may hold its draws in another order.
    for flip in (0.0, 1.0):
        if agree(partial(_shares, flip, None)):
            return Agrees("equal draws give equal results")
        if all(agree(partial(_shares, flip, share)) for share in (0.07, 0.41, 0.83)):
            return Agrees("equal draws give equal results, and the sides hold them in other orders")
    if len(sizes[0]) > 1:
        return Unjudged("the two sides combine their random draws in other ways")
    return Differs(DrawsDiffer(plain, region, "use of the draws", calls, {}))


def _shares(flip: float, level: float | None, side: SideName, size: int, number: int) -> np.ndarray:
    return np.abs(flip * (side == "a") - (quantiles(size, number) if level is None else np.full(size, level)))


def _draws(region: Region, side: SideName) -> bool:
    return any(call.random for call in region.subgraph(side).calls)


def _same_call(models: ModelPair, region: Region, a: Call, b: Call) -> bool:
    names = {label(call.place.op).removesuffix("like") for call in (a, b)}
    aligned = align_calls(models, region)
    return names in ({"rand"}, {"randn"}) or (len(names) == 1 and aligned.same_spelling and not aligned.differing)


def _same_mean(a: np.ndarray, b: np.ndarray) -> bool:
    # A small sample's own spread can be small by chance, so it is given more room.
    room = tolerances.SIGMAS * (1 + 16 / max(a.size, 1))
    return a.size < 16 or bool(abs(a.mean() - b.mean()) <= room * np.sqrt((a.var() + b.var()) / a.size))


def _same_shape(a: np.ndarray, b: np.ndarray) -> bool:
    """Kolmogorov and Smirnov's test, for two samples of one size."""
    points = np.concatenate([a, b])
    below_a, below_b = (np.searchsorted(np.sort(sample), points, "right") for sample in (a, b))
    return bool(
        2 * np.exp(-(float(np.abs(below_a - below_b).max(initial=0)) ** 2) / max(a.size, 1)) > tolerances.CHANCE
    )


def _last(calls: Sequence[Call]) -> Call | None:
    return calls[-1] if calls else None


def _dropouts(models: ModelPair, region: Region, side: SideName) -> list[_Dropout]:
    found = []
    for call in region.subgraph(side).calls:
        rate = max((call.arguments[name] for name in without_dropout(call)), default=0.0)
        if rate and len(call.inputs) == len(call.outputs) == 1:
            before, after = (models.sides[side].capture.tensors[name] for name in (*call.inputs, *call.outputs))
            found.append(_observed(call, rate, before.astype(np.float64), after.astype(np.float64)))
        elif rate:
            found.append(_Dropout(call, rate))
    return found


def _observed(call: Call, rate: float, before: np.ndarray, after: np.ndarray) -> _Dropout:
    visible = (before != 0) & np.isfinite(before)
    ratios = after[visible & (after != 0)] / before[visible & (after != 0)]
    if not ratios.size or np.ptp(ratios) > 0.02 * abs(ratios[0]):
        return _Dropout(call, rate)
    return _Dropout(call, rate, float(np.median(ratios)), np.ma.masked_array(after == 0, ~visible))


def differing_dropout(plain: Experiment, region: Region) -> DrawsDiffer | None:
    found = {side: _dropouts(plain.models, region, side) for side in SIDES}
    calls = {side: _last([x.call for x in found[side]] or region.subgraph(side).calls) for side in SIDES}
    witness = partial(DrawsDiffer, plain, region)
    rates = {side: 1 - float(np.prod([1 - each.rate for each in found[side]])) for side in SIDES if found[side]}
    if len(rates) < len(SIDES):
        return witness("one side drops", calls, rates) if rates else None
    if not np.isclose(rates["a"], rates["b"], rtol=1e-6):
        return witness("dropout rate", calls, rates)
    x, y = found["a"][-1], found["b"][-1]
    if x.scale is None or y.scale is None or len(found["a"]) != len(found["b"]):
        return None
    if not np.isclose(x.scale, y.scale, rtol=min(0.01, x.rate / 2)):
        return witness("dropout scale", calls, {"a": x.scale, "b": y.scale})
    if x.dropped is None or y.dropped is None or x.dropped.shape != region.layout.shape:
        return None
    if y.dropped.size != x.dropped.size or y.call.outputs[0] != region.b.output:
        return None
    masks = {"a": x.dropped, "b": region.layout.to_a(y.dropped)}
    for side in SIDES:
        mask, other = masks[side], masks[opposite(side)]
        if axes := [axis for axis in range(mask.ndim) if _shared(mask, axis, x.rate) and _varies(other, axis)]:
            return witness("shared along axes", calls, {side: axes})
    return None


def _varies(mask: np.ndarray, axis: int) -> bool:
    return bool(np.ma.filled(mask.any(axis) & ~mask.all(axis), False).any())


def _shared(mask: np.ndarray, axis: int, rate: float) -> bool:
    """Whether the mask is the same all along an axis, beyond what chance could do even if other axes are shared."""
    if _varies(mask, axis):
        return False
    free = [other for other in range(mask.ndim) if other == axis or _varies(mask, other)]
    lines = int(np.prod([mask.shape[other] for other in free if other != axis]))
    seen = np.ma.count(mask) / mask.size
    length = max(1.0, seen * mask.shape[axis])
    return bool((rate**length + (1 - rate) ** length) ** lines < tolerances.CHANCE)
