"""Find what a few steps do not show of two optimizers: where their schedules part, and how they clip."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import norm
from onnxdiff.core.converter import Setting
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.recording.trainer import Arrays, Trajectory, stored
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import both
from onnxdiff.verify.gradients.comparison import as_in_a, gaps_by_name, widest
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.following import Updates
from onnxdiff.verify.updates.settings import SettingDifference

_MOST_STEPS = 100_000
_RESTART = 0.3  # of the peak, in one step. A cosine that merely goes on rises more slowly.
_HUGE_NORM = 1e6  # above any limit that is meant to act


def with_schedules(
    updates: Updates, b: Trajectory, seen: Sequence[SettingDifference], *, shown: bool
) -> list[SettingDifference]:
    """The differences `seen` in the steps, with the scheduled settings judged over their whole schedule instead."""
    own, other = both(
        lambda: updates.sides["a"].look_ahead(_MOST_STEPS), lambda: updates.sides["b"].look_ahead(_MOST_STEPS)
    )
    found = list(seen)
    for meaning in {**own, **other}:
        x = own.get(meaning) or updates.plain.steps[0].settings.get(meaning)
        y = other.get(meaning) or b.steps[0].settings.get(meaning)
        if x and y and (_varies(x) or _varies(y)):
            parted = list(_parting(meaning, x, y, updates.partners))
            # A schedule that reads the loss can part in the real steps alone.
            parted = parted or [replace(each, scheduled=True) for each in seen if each.meaning == meaning and shown]
            found = [*(each for each in found if each.meaning != meaning), *parted]
    return found


def _varies(setting: Setting) -> bool:
    return isinstance(setting.value, list) and any(min(x) != max(x) for x in _distinct(setting))


def _distinct(setting: Setting) -> list[list[float]]:
    return list({id(x): x for x in (setting.value, *setting.by_parameter.values())}.values())


def _parting(meaning: str, a: Setting, b: Setting, partners: Mapping[str, str]) -> Iterator[SettingDifference]:
    groups, values = defaultdict(list), {}
    for name, partner in partners.items():
        x, y = a.by_parameter.get(name, a.value), b.by_parameter.get(partner, b.value)
        groups[id(x), id(y)].append(name)
        values[id(x), id(y)] = x, y
    parted: dict[tuple[int, float, float], list[str]] = defaultdict(list)
    for key, names in groups.items():
        length = min(len(each) for each in values[key] if isinstance(each, list))
        x, y = (np.resize(each, length) for each in values[key])
        peak = np.maximum.accumulate(np.maximum(x, y))
        # A schedule that has come down to zero is over, whatever its formula gives after that, unless it restarts.
        restarts = np.append(np.maximum(x, y)[1:], 0) > _RESTART * peak
        over = np.logical_or.accumulate((peak > 0) & (np.maximum(x, y) <= 0) & ~restarts)
        for step in np.flatnonzero(~over & (np.abs(x - y) > tolerances.SCHEDULED * peak[-1]))[:1]:
            parted[int(step), float(x[step]), float(y[step])] += names
    for (step, own, other), names in parted.items():
        which = tuple(names) if len(names) < len(partners) else ()
        yield SettingDifference(meaning, step, Setting(a.name, own), Setting(b.name, other), which, scheduled=True)


def other_clipping(models: ModelPair, updates: Updates, b: Trajectory, folder: Path) -> list[SettingDifference]:
    """Both sides clip gradients that are far too large. Adam would hide their limits in ordinary steps."""
    stated = {"a": updates.plain.steps[0].settings.get("clipping"), "b": b.steps[0].settings.get("clipping")}
    if not any(stated.values()):
        return []
    factor = _HUGE_NORM / (norm(updates.inputs["b"][0].gradients.values()) or 1.0)

    def clipped(side: SideName) -> Arrays:
        given = updates.inputs[side][0].gradients
        limits = {name: np.finfo(x.dtype if x.dtype == np.float16 else np.float32).max for name, x in given.items()}
        huge = {name: np.clip(x.astype(float) * factor, -limits[name], limits[name]) for name, x in given.items()}
        return updates.sides[side].clipped(stored({x: np.asarray(huge[x], given[x].dtype) for x in huge}, folder))

    left = {side: clipped(side) for side in SIDES}
    theirs = as_in_a(models, left["b"])
    apart = widest(left["a"], theirs, gaps_by_name(left["a"], theirs))
    if apart is None or apart.relative <= tolerances.UNRECORDED:
        return []
    return [
        SettingDifference(
            "clipping", 0, stated["a"], stated["b"], norms=(norm(left["a"].values()), norm(left["b"].values()))
        )
    ]
