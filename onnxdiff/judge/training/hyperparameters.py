"""Put a difference between two optimizers into words. To teach it a new one, add a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from onnxdiff.core.converter import Setting
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import Finding
from onnxdiff.core.text import listed, sentence
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.training.updates import UpdateMismatch, Updates
from onnxdiff.recording.trainer import Trajectory

_WORDS = {
    "learning_rate": "learning rate",
    "decay": "decay of the squared gradients' average",
    "weight_decay": "weight decay",
    "initial_accumulator": "accumulator's start",
}
_FORMULAS = {
    frozenset({"paddle.optimizer.RMSProp", "torch.optim.RMSprop"}): (
        "Paddle's RMSProp adds epsilon under the square root and torch's outside it, which shows on small gradients."
    ),
    frozenset(
        {"paddle.optimizer.Adam", "torch.optim.AdamW"}
    ): "Adam adds weight decay to the gradient; AdamW does not.",
    frozenset(
        {"paddle.optimizer.AdamW", "torch.optim.Adam"}
    ): "Adam adds weight decay to the gradient; AdamW does not.",
}
_FAMILIES = {"momentum": "sgd"}
_CLEARLY_CLOSER = 2

_Differences = dict[str, tuple[int, Setting | None, Setting | None]]


def step_finding(models: ModelPair, updates: Updates, b: Trajectory, misses: Sequence[UpdateMismatch]) -> Finding:
    a, names = updates.plain, (models.name("a"), models.name("b"))
    first = min(misses, key=lambda miss: (miss.step, -miss.relative))
    differing = _differing(a, b)
    parts = [_words(meaning, *entry, names) for meaning, entry in differing.items()]
    kinds = [short_name(trajectory.optimizer.op) for trajectory in (a, b)]
    if len({_FAMILIES.get(kind.lower(), kind.lower()) for kind in kinds}) > 1:
        parts.insert(0, f"{names[0]} uses {kinds[0]} where {names[1]} uses {kinds[1]}.")
    changes = _changes(differing)
    verified = bool(changes) and not updates.misses(updates.follow({key: new for key, (_, new) in changes.items()}))
    if not verified and (formula := _FORMULAS.get(frozenset({a.optimizer.op, b.optimizer.op}))):
        parts.append(formula)
    if not verified and not differing and len(misses) < len(updates.names):
        which = listed([miss.name for miss in misses], 4)
        idle = all(miss.idle for miss in misses)
        parts.append(f"Only one of them updates {which}." if idle else f"They treat {which} differently.")
    fix = "Give both optimizers the same parameters, groups, clipping and schedule."
    if changes:
        fix = _advice(changes, names[0], a) + " That alone does not remove the difference." * (not verified)
    return Finding(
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


def faint_difference(models: ModelPair, updates: Updates, b: Trajectory) -> Finding | None:
    """For steps that are within their bounds, as a weight decay is at a fine-tuning rate, though a setting differs.

    It is verified if the other side's settings bring the weights much closer. Otherwise it is only worth a note.
    """
    a, names = updates.plain, (models.name("a"), models.name("b"))
    differing = _differing(a, b)
    if not (changes := _changes(differing)):
        return None
    before = updates.residual(a)
    after = updates.residual(updates.follow({key: new for key, (_, new) in changes.items()}))
    verified = after * _CLEARLY_CLOSER < before
    effect = "One step shows it only in the last bits, but they add up." if verified else "These steps do not show it."
    message = " ".join([*(_words(meaning, *differing[meaning], names) for meaning in changes), effect])
    fix = _advice(changes, names[0], a)
    return Finding("definition", message, a.optimizer, b.optimizer, "step", fix=fix, verified=verified)


def differences_in_words(a: Trajectory, b: Trajectory, names: tuple[str, str]) -> list[str]:
    """For optimizers that cannot be run again. Clipping is left out: torch's is done in the loop."""
    parts = [_words(meaning, *entry, names) for meaning, entry in _differing(a, b).items() if meaning != "clipping"]
    kinds = [short_name(trajectory.optimizer.op) for trajectory in (a, b)]
    if len({_FAMILIES.get(kind.lower(), kind.lower()) for kind in kinds}) > 1:
        parts.insert(0, sentence(f"{names[0]} uses {kinds[0]} where {names[1]} uses {kinds[1]}."))
    return parts


def _changes(differing: _Differences) -> dict[str, tuple[str, Any]]:
    """For each number of A's that can be set to B's from the start, its name and that value."""
    return {
        meaning: (own.name, other.value if other else type(own.value)())
        for meaning, (step, own, other) in differing.items()
        if own and not step and isinstance(own.value, int | float)
        if other is None or isinstance(other.value, int | float)
    }


def _advice(changes: Mapping[str, tuple[str, Any]], side: str, trajectory: Trajectory) -> str:
    arguments = ", ".join(f"{name}={_shown(value)}" for name, value in changes.values())
    return f"Pass {arguments} to {side}'s {short_name(trajectory.optimizer.op)}."


def _differing(a: Trajectory, b: Trajectory) -> _Differences:
    """Each setting that differs, at the first step where it does. One that a side lacks counts as off."""
    found: _Differences = {}
    for step, (x, y) in enumerate(zip(a.steps, b.steps, strict=True)):
        for meaning in {**x.settings, **y.settings}:
            own, other = x.settings.get(meaning), y.settings.get(meaning)
            if not _same(own, other):
                found.setdefault(meaning, (step, own, other))
    return found


def _same(a: Setting | None, b: Setting | None) -> bool:
    if a is None or b is None:
        return all(each is None or each.value == 0 for each in (a, b))
    numbers = isinstance(a.value, int | float) and isinstance(b.value, int | float)
    return math.isclose(a.value, b.value, rel_tol=1e-7) if numbers else a.value == b.value


def _words(meaning: str, step: int, a: Setting | None, b: Setting | None, names: tuple[str, str]) -> str:
    own, other = (
        "none" if each is None else each.name if each.value is None else f"{each.name}={_shown(each.value)}"
        for each in (a, b)
    )
    when = f" from step {step + 1} of the schedule" if step else ""
    return f"The {_WORDS.get(meaning, meaning)} differs{when}: {names[0]} has {own} where {names[1]} has {other}."


def _shown(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
