"""Put a difference between two optimizers into words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.converter import Setting
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import Finding
from onnxdiff.core.text import listed, sentence
from onnxdiff.judge.known.rules import applied, rules_for, side_of
from onnxdiff.judge.known.table import Rule
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.training.updates import UpdateMismatch, Updates
from onnxdiff.recording.trainer import Trajectory
from onnxdiff.reference import tolerances

_WORDS = {
    "learning_rate": "learning rate",
    "decay": "decay of the squared gradients' average",
    "weight_decay": "weight decay",
    "nesterov": "kind of momentum",
    "initial_accumulator": "accumulator's start",
}
_FAMILIES = {"momentum": "sgd"}


@dataclass(frozen=True)
class _Difference:
    """A setting, at the first step where it differs."""

    meaning: str
    step: int
    a: Setting | None
    b: Setting | None
    parameters: tuple[str, ...] = ()
    """A's, where it differs for these only."""
    base: float | None = None
    """What A's group states it as a multiple of."""

    @property
    def mended(self) -> Any:
        """The number that A would have to get from the start, if there is one."""
        if self.step or not (self.a and isinstance(self.a.value, int | float)):
            return None
        value = self.b.value if self.b else type(self.a.value)()
        return value if isinstance(value, int | float) else None


def step_finding(models: ModelPair, updates: Updates, b: Trajectory, misses: Sequence[UpdateMismatch]) -> Finding:
    a, names = updates.plain, (models.name("a"), models.name("b"))
    first = min(misses, key=lambda miss: (miss.step, -miss.relative))
    differing = _differing(a, b, _partners(models, updates))
    changes = _changes(differing)
    mended = updates.follow(changes) if changes else a
    verified = bool(changes) and not updates.misses(mended)
    rule = _rule(models, a, b, differing) if verified else None
    kinds = [_kind(a), _kind(b)]
    parts = [_words(each, names) for each in differing]
    if not verified and kinds == ["rmsprop"] * 2 and (moved := _moved_epsilon(models, updates, b, changes, mended)):
        differing = [*(each for each in differing if each.meaning != "epsilon"), moved]
        verified = not updates.misses(updates.follow(_changes(differing)))
        [known] = rules_for(models, "update", "rmsprop")
        # A rule is what `--allow` waives, so it names a finding only if that has no other cause.
        rule = known if len(differing) == 1 else None
        parts += [] if rule else [known.why]
    if not verified and kinds[0] != kinds[1]:
        parts.insert(0, f"{names[0]} uses {_written(a)} where {names[1]} uses {_written(b)}.")
        parts += ["One adds weight decay to the gradient, and the other does not."] * (set(kinds) == {"adam", "adamw"})
    if not verified and not differing and len(misses) < len(updates.names):
        which = listed([miss.name for miss in misses], 4)
        idle = all(miss.idle for miss in misses)
        parts.append(f"Only one of them updates {which}." if idle else f"They treat {which} differently.")
    fix = "Give both optimizers the same parameters, groups, clipping and schedule."
    if not verified and kinds[0] != kinds[1]:
        fix = f"Use the counterpart of {_written(b)} in {names[0]}, with the same settings."
    elif _changes(differing):
        fix = _advice(differing, names[0], a) + " That alone does not remove the difference." * (not verified)
    finding = Finding(
        "definition",
        " ".join(["The optimizers take other steps from the same weights and gradients.", *map(sentence, parts)]),
        a.optimizer,
        b.optimizer,
        "step",
        fix=fix,
        verified=verified,
        evidence=f"{len(misses)} of {len(updates.names)} parameters differ, first at step {first.step + 1}: an element "
        f"of {first.name} moves by {first.example[0]:.6g} against {first.example[1]:.6g}.",
    )
    return applied(rule, models, finding, keep_fix=True) if rule else finding


def faint_difference(models: ModelPair, updates: Updates, b: Trajectory) -> Finding | None:
    """For steps that are within their bounds, as a weight decay is at a fine-tuning rate, though a setting differs.

    It is verified if the other side's settings bring the weights much closer. Otherwise it is only worth a note.
    """
    a, names = updates.plain, (models.name("a"), models.name("b"))
    differing = [each for each in _differing(a, b, _partners(models, updates)) if each.mended is not None]
    if not differing:
        return None
    verified = updates.residual(updates.follow(_changes(differing))) * tolerances.HELPS < updates.residual(a)
    effect = "One step shows it only in the last bits, but they add up." if verified else "These steps do not show it."
    message = " ".join([*(_words(each, names) for each in differing), effect])
    fix = _advice(differing, names[0], a)
    finding = Finding("definition", message, a.optimizer, b.optimizer, "step", fix=fix, verified=verified)
    rule = _rule(models, a, b, differing) if verified else None
    return applied(rule, models, finding, keep_fix=True) if rule else finding


def differences_in_words(a: Trajectory, b: Trajectory, names: tuple[str, str]) -> list[str]:
    """For optimizers that cannot be run again. Clipping is left out: torch's is done in the loop."""
    parts = [_words(each, names) for each in _differing(a, b, {"": ""}) if each.meaning != "clipping"]
    if _kind(a) != _kind(b):
        parts.insert(0, sentence(f"{names[0]} uses {_written(a)} where {names[1]} uses {_written(b)}."))
    return parts


def _kind(trajectory: Trajectory) -> str:
    kind = short_name(trajectory.optimizer.op).lower()
    return _FAMILIES.get(kind, kind) + "w" * ("decoupled" in trajectory.steps[0].settings)


def _written(trajectory: Trajectory) -> str:
    decoupled = trajectory.steps[0].settings.get("decoupled")
    return short_name(trajectory.optimizer.op) + (f" with {decoupled.name}=True" if decoupled else "")


def _rule(models: ModelPair, a: Trajectory, b: Trajectory, differing: Sequence[_Difference]) -> Rule | None:
    """The known difference that is all that differs, if there is one."""
    paddle = side_of(models, "paddle")
    if paddle is None or not all(each.a and each.b for each in differing):
        return None
    own, other = ([getattr(each, side) for each in differing] for side in (("a", "b") if paddle == "a" else ("b", "a")))
    base = (a if paddle == "a" else b).steps[0].settings["learning_rate"].value
    if all(each.meaning == "learning_rate" and each.parameters for each in differing) and all(
        math.isclose(x.value, base * y.value, rel_tol=1e-6) for x, y in zip(own, other, strict=True)
    ):
        return next(iter(rules_for(models, "update", "group")), None)
    stated = [(each.name, each.value) for each in own]
    return next(
        (rule for rule in rules_for(models, "setting", _kind(a)) if [(rule.argument, rule.value)] == stated), None
    )


def _moved_epsilon(
    models: ModelPair, updates: Updates, b: Trajectory, changes: Mapping[str, Any], mended: Trajectory
) -> _Difference | None:
    """The epsilon that stands for B's on the other side of the square root, if it brings the steps closer."""
    own, other = (each.steps[0].settings.get("epsilon") for each in (updates.plain, b))
    if not (own and other and rules_for(models, "update", "rmsprop")):
        return None
    value = other.value ** (2 if side_of(models, "paddle") == "a" else 0.5)
    after = updates.residual(updates.follow({**changes, "epsilon": value}))
    moved = _Difference("epsilon", 0, own, Setting("", value))
    return moved if after * tolerances.HELPS < updates.residual(mended) else None


def _changes(differing: Sequence[_Difference]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for each in (each for each in differing if each.mended is not None):
        if each.parameters:
            changes.setdefault(each.meaning, {}).update(dict.fromkeys(each.parameters, each.mended))
        else:
            changes[each.meaning] = each.mended
    return changes


def _advice(differing: Sequence[_Difference], side: str, trajectory: Trajectory) -> str:
    arguments: dict[tuple[str, ...], list[str]] = {}
    for each in differing:
        if each.a and each.mended is not None:
            value = each.mended / each.base if each.base else each.mended
            arguments.setdefault(each.parameters, []).append(f"{each.a.name}={_shown(value)}")
    name = f"{side}'s {short_name(trajectory.optimizer.op)}"
    return " ".join(
        f"Pass {', '.join(given)} to {f'a group of {listed(names, 4)} in ' if names else ''}{name}."
        for names, given in arguments.items()
    )


def _partners(models: ModelPair, updates: Updates) -> dict[str, str]:
    partners = {pair.a.piece.parameter: pair.b.piece.parameter for pair in models.weights}
    return {name: partners[name] for name in updates.names}


def _differing(a: Trajectory, b: Trajectory, partners: Mapping[str, str]) -> list[_Difference]:
    """Each setting that differs for some pair of parameters. One that a side lacks counts as off."""
    found: dict[str, list[_Difference]] = {}
    for step, (x, y) in enumerate(zip(a.steps, b.steps, strict=True)):
        for meaning in [each for each in {**x.settings, **y.settings} if each != "decoupled" and not found.get(each)]:
            found[meaning] = list(_at(meaning, step, x.settings.get(meaning), y.settings.get(meaning), partners))
    return [each for differences in found.values() for each in differences]


def _at(
    meaning: str, step: int, a: Setting | None, b: Setting | None, partners: Mapping[str, str]
) -> Iterator[_Difference]:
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
            yield _Difference(meaning, step, own, other, tuple(names) if grouped else (), base)


def _same(a: Setting | None, b: Setting | None) -> bool:
    if a is None or b is None:
        return all(each is None or each.value == 0 for each in (a, b))
    numbers = isinstance(a.value, int | float) and isinstance(b.value, int | float)
    return math.isclose(a.value, b.value, rel_tol=1e-7) if numbers else a.value == b.value


def _words(difference: _Difference, names: tuple[str, str]) -> str:
    own, other = (
        "none" if each is None else each.name if each.value is None else f"{each.name}={_shown(each.value)}"
        for each in (difference.a, difference.b)
    )
    when = f" from step {difference.step + 1} of the schedule" if difference.step else ""
    which = f" for {listed(difference.parameters, 4)}" if difference.parameters else ""
    what = _WORDS.get(difference.meaning, difference.meaning)
    verb = "comes to" if which else "has"
    return f"The {what} differs{which}{when}: {names[0]} {verb} {own} where {names[1]} has {other}."


def _shown(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
