"""Compare random calls by their statistics. Different draws are never a finding."""

from dataclasses import dataclass

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import Place
from onnxdiff.core.program import without_dropout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import align_calls
from onnxdiff.judge.definitions import call_names
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.reference import tolerances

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


def dropout_finding(models: ModelPair, region: Region) -> Finding | None:
    found = {side: _dropouts(models, region, side) for side in SIDES}
    if not any(found.values()):
        return None
    problem = _differing_dropout(models, region, found["a"], found["b"])
    if problem is None:
        return None
    places = {s: found[s][-1].call.place if found[s] else _last_place(region, s) for s in SIDES}
    message, fix = problem
    return Finding(
        "definition", sentence(message), places["a"], places["b"], fix=fix, kind=message, region=region.index
    )


def distribution_finding(models: ModelPair, region: Region) -> Finding | None:
    """For a region that draws freely. Raises `NotEvaluable` where the draws cannot be told from the data."""
    drawing = {side: [call for call in region.subgraph(side).calls if call.random] for side in SIDES}
    places = {side: drawing[side][-1].place if drawing[side] else _last_place(region, side) for side in SIDES}
    for side in SIDES:
        if not drawing[opposite(side)]:
            if any(_draws(each, opposite(side)) and not _draws(each, side) for each in models.regions):
                raise NotEvaluable("the two sides draw their random numbers in other ways")
            message = f"Only {models.name(side)} draws random numbers here, in {call_names(drawing[side])}."
            return Finding(
                "definition",
                message,
                places["a"],
                places["b"],
                region=region.index,
                fix="Draw on both sides, or on neither.",
            )
    computing = {
        side: [x for x in models.computing(region, side) if "empty" not in label(x.place.op)] for side in SIDES
    }
    if any(computing[side] != drawing[side][-1:] for side in SIDES):
        raise NotEvaluable("random draws are mixed with other calls here")
    a, b = (models.recorded(region, side).astype(np.float64).ravel() for side in SIDES)
    moments = (a, (a - a.mean()) ** 2), (b, (b - b.mean()) ** 2)
    if a.size == b.size and all(map(_same_mean, *moments)) and _same_shape(a, b):
        if a.size < _TELLING_DRAWS and not _same_call(models, region, drawing["a"][-1], drawing["b"][-1]):
            raise NotEvaluable(f"{a.size} random draws are too few to tell their distribution")
        return None
    message = (
        f"The draws follow different distributions: {a.size} values of mean {a.mean():.3g} and deviation "
        f"{a.std():.3g}, against {b.size} of mean {b.mean():.3g} and deviation {b.std():.3g}."
    )
    fix = "Draw from the same distribution on both sides."
    return Finding("definition", message, places["a"], places["b"], fix=fix, region=region.index)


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


def _last_place(region: Region, side: SideName) -> Place | None:
    calls = region.subgraph(side).calls
    return calls[-1].place if calls else None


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


def _differing_dropout(
    models: ModelPair, region: Region, a: list[_Dropout], b: list[_Dropout]
) -> tuple[str, str] | None:
    name_a, name_b = models.name("a"), models.name("b")
    if not (a and b):
        side, dropout = (name_a, a[-1]) if a else (name_b, b[-1])
        return (
            f"Only {side} drops values at random here: its {short_name(dropout.call.place.op)} is active, at a rate "
            f"of {dropout.rate:g}.",
            "Check the rate and the mode on both sides. A functional dropout needs training=self.training.",
        )
    rates = [1 - float(np.prod([1 - dropout.rate for dropout in found])) for found in (a, b)]
    if not np.isclose(rates[0], rates[1], rtol=1e-6):
        return f"{name_a} drops values at a rate of {rates[0]:g}, and {name_b} at {rates[1]:g}.", "Use the same rate."
    x, y = a[-1], b[-1]
    if x.scale is None or y.scale is None or len(a) != len(b):
        return None
    if not np.isclose(x.scale, y.scale, rtol=min(0.01, x.rate / 2)):
        return (
            f"{name_a}'s dropout scales what it keeps by {x.scale:.4g}, and {name_b}'s by {y.scale:.4g}.",
            "Pass mode='upscale_in_train' to Paddle's dropout.",
        )
    if x.dropped is None or y.dropped is None or x.dropped.shape != region.layout.shape:
        return None
    if y.dropped.size != x.dropped.size or y.call.outputs[0] != region.b.output:
        return None
    masks = {name_a: x.dropped, name_b: region.layout.to_a(y.dropped)}
    for (name, mask), other in zip(masks.items(), reversed(masks.values()), strict=True):
        if axes := [axis for axis in range(mask.ndim) if _shared(mask, axis, x.rate) and _varies(other, axis)]:
            message = (
                f"The masks differ in shape: only {name}'s dropout draws once for all positions along axes {axes}."
            )
            return message, "Drop single elements on both sides, or whole channels on both."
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
