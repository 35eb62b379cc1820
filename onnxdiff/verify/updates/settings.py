"""Find the settings in which two optimizers differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.claims import Witness
from onnxdiff.core.converter import Setting
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import Both
from onnxdiff.recording.trainer import Trajectory
from onnxdiff.verify.model_pair import ModelPair

_FAMILIES = {"momentum": "sgd"}


@dataclass(frozen=True)
class SettingDifference(Both[Setting | None]):
    """A setting, at the first step where it differs."""

    meaning: str
    step: int
    a: Setting | None
    b: Setting | None
    parameters: tuple[str, ...] = ()
    """A's, where it differs for these only."""
    base: float | None = None
    """What A's group states it as a multiple of."""
    scheduled: bool = False
    """A schedule changes it on at least one side, so that no constant stands for it."""
    norms: tuple[float, float] | None = None
    """For clipping: what each side leaves of a huge gradient."""

    @property
    def corrected(self) -> Any:
        """The number that A would have to get from the start, if there is one."""
        if self.step or self.scheduled or not (self.a and isinstance(self.a.value, int | float)):
            return None
        value = self.b.value if self.b else type(self.a.value)()
        return value if isinstance(value, int | float) else None


def algorithm(trajectory: Trajectory) -> str:
    """A name that is equal for the same optimizer in both frameworks."""
    kind = short_name(trajectory.optimizer.op).lower()
    return _FAMILIES.get(kind, kind) + "w" * ("decoupled" in trajectory.steps[0].settings)


def changes_for(differing: Sequence[SettingDifference]) -> dict[str, Any]:
    """What `Side.follow` must change to give A the other side's settings."""
    changes: dict[str, Any] = {}
    for each in (each for each in differing if each.corrected is not None):
        if each.parameters:
            changes.setdefault(each.meaning, {}).update(dict.fromkeys(each.parameters, each.corrected))
        else:
            changes[each.meaning] = each.corrected
    return changes


def differing_settings(a: Trajectory, b: Trajectory, partners: Mapping[str, str]) -> list[SettingDifference]:
    """Each setting that differs for some pair of parameters. One that a side lacks counts as off."""
    found: dict[str, list[SettingDifference]] = {}
    for step, (x, y) in enumerate(zip(a.steps, b.steps, strict=True)):
        for meaning in [each for each in {**x.settings, **y.settings} if each != "decoupled" and not found.get(each)]:
            found[meaning] = list(_at(meaning, step, x.settings.get(meaning), y.settings.get(meaning), partners))
    return [each for differences in found.values() for each in differences]


def _at(
    meaning: str, step: int, a: Setting | None, b: Setting | None, partners: Mapping[str, str]
) -> Iterator[SettingDifference]:
    def of(setting: Setting | None, name: str) -> tuple[str, Any] | None:
        return (setting.name, setting.by_parameter.get(name, setting.value)) if setting else None

    groups: dict[Any, list[str]] = {}
    for name, partner in partners.items():
        groups.setdefault((of(a, name), of(b, partner)), []).append(name)
    grouped = len(groups) > 1 or bool(a and a.by_parameter)
    for stated, names in groups.items():
        own, other = (each and Setting(*each) for each in stated)
        if not _same(own, other):
            base = a.value if grouped and a and a.is_factor else None
            yield SettingDifference(meaning, step, own, other, tuple(names) if grouped else (), base)


def _same(a: Setting | None, b: Setting | None) -> bool:
    if a is None or b is None:
        return all(each is None or each.value == 0 for each in (a, b))
    numbers = isinstance(a.value, int | float) and isinstance(b.value, int | float)
    return math.isclose(a.value, b.value, rel_tol=1e-7) if numbers else a.value == b.value


@dataclass(frozen=True, eq=False)
class OptimizersDiffer(Witness):
    models: ModelPair
    a: Trajectory
    b: Trajectory
    settings: Sequence[SettingDifference]

    @property
    def fault(self) -> str:
        parts = [f"{algorithm(self.a)} against {algorithm(self.b)}"] if algorithm(self.a) != algorithm(self.b) else []
        for each in self.settings:
            a, b = (_stated(setting) for setting in each)
            parts.append(f"{each.meaning} {a} against {b}")
        return ", ".join(dict.fromkeys(parts)) or "other updates"


def _stated(setting: Setting | None) -> str:
    if setting is None or setting.value is None:
        return setting.name if setting else "none"
    return f"{setting.value:.4g}" if isinstance(setting.value, float) else str(setting.value)
