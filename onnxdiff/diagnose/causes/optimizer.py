"""Put a difference between two optimizers into words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxdiff.core.converter import Setting
from onnxdiff.core.edits import Edit, SetArguments
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.core.text import listed, sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.diagnose.known.rules import applied, rules_for, side_of
from onnxdiff.diagnose.known.table import Rule
from onnxdiff.recording.trainer import Trajectory
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.gradients.comparison import as_in_a
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.comparison import storing_error, update_gap
from onnxdiff.verify.updates.following import Updates
from onnxdiff.verify.updates.settings import SettingDifference, algorithm, changes_for
from onnxdiff.verify.updates.steps import StepsDiffer
from onnxdiff.verify.updates.stored import StoredStepsDiffer

_WORDS = {
    "learning_rate": "learning rate",
    "decay": "decay of the squared gradients' average",
    "weight_decay": "weight decay",
    "nesterov": "kind of momentum",
    "initial_accumulator": "accumulator's start",
}
_SAME_AGAIN = "Give both optimizers the same parameters, groups, clipping and schedule."


def recognise(context: Context[StepsDiffer | StoredStepsDiffer]) -> Explanation | None:
    witness = context.witness
    if isinstance(witness, StoredStepsDiffer):
        return _of_captures(witness, differs=context.differs)
    return _of_misses(witness) if witness.misses else _of_hidden(witness)


def _of_misses(witness: StepsDiffer) -> Explanation:
    models, updates, misses, a, b = witness.models, witness.updates, witness.misses, witness.a, witness.b
    names = models.name("a"), models.name("b")
    first = min(misses, key=lambda miss: (miss.step, -miss.relative))
    differing = witness.settings
    changes = changes_for(differing)
    followed = updates.follow(changes) if changes else a
    # These steps may agree with a constant in place of a schedule, and later ones would not.
    lasting = not any(each.scheduled or each.norms for each in differing)
    verified = bool(changes) and lasting and not updates.misses(followed)
    rule = _rule(models, a, b, differing) if verified else None
    kinds = [algorithm(a), algorithm(b)]
    parts = [_words(each, names) for each in differing]
    if not verified and kinds == ["rmsprop"] * 2 and (moved := _moved_epsilon(models, updates, b, changes, followed)):
        differing = [*(each for each in differing if each.meaning != "epsilon"), moved]
        verified = lasting and not updates.misses(updates.follow(changes_for(differing)))
        [known] = rules_for(models, "update", "rmsprop")
        # A rule is what `--allow` waives, so it names a finding only if that has no other cause.
        rule = known if len(differing) == 1 else None
        if rule is None:
            parts.append(known.why)
    if not verified and kinds[0] != kinds[1]:
        parts.insert(0, f"{names[0]} uses {_written(a)} where {names[1]} uses {_written(b)}.")
        if set(kinds) == {"adam", "adamw"}:
            parts.append("One adds weight decay to the gradient, and the other does not.")
    if not verified and not differing and len(misses) < len(updates.names):
        which = listed([miss.name for miss in misses], 4)
        idle = all(miss.idle for miss in misses)
        parts.append(f"Only one of them updates {which}." if idle else f"They treat {which} differently.")
    if not (verified or differing) and kinds == ["adamax"] * 2 and _only_by_epsilon(witness):
        rule = next(iter(rules_for(models, "update", "adamax")), None)
    fix = _SAME_AGAIN
    if not verified and kinds[0] != kinds[1]:
        fix = f"Use the counterpart of {_written(b)} in {names[0]}, with the same settings."
    elif changes_for(differing):
        fix = _advice(differing, names[0], a)
        if not verified:
            fix = _no_decay(witness) or f"{fix} That alone does not remove the difference."
    finding = Explanation(
        " ".join(["The optimizers take other steps from the same weights and gradients.", *map(sentence, parts)]),
        a.optimizer,
        b.optimizer,
        fix=fix,
        verified=verified,
        edits=_edits(differing, a),
        evidence=f"{len(misses)} of {len(updates.names)} parameters differ, first at step {first.step + 1}: an element "
        f"of {first.name} moves by {first.example[0]:.6g} against {first.example[1]:.6g}.",
    )
    return applied(rule, models, finding, keep_fix=bool(differing)) if rule else finding


def _of_hidden(witness: StepsDiffer) -> Explanation:
    """For steps that are within their bounds though a setting differs."""
    models, a, b, differing = witness.models, witness.a, witness.b, witness.settings
    names = models.name("a"), models.name("b")
    effect = "These steps do not show it yet."
    if witness.helps:
        effect = "One step shows it only in the last bits, but they add up."
    message = " ".join([*(_words(each, names) for each in differing), effect])
    correctable = all(each.corrected is not None for each in differing)
    fix = _no_decay(witness) or _advice(differing, names[0], a) or _SAME_AGAIN
    found = Explanation(message, a.optimizer, b.optimizer, fix=fix, verified=witness.helps and correctable)
    found = replace(found, edits=_edits(differing, a))
    rule = _rule(models, a, b, differing) if correctable else None
    return applied(rule, models, found, keep_fix=True) if rule else found


def _of_captures(witness: StoredStepsDiffer, *, differs: bool) -> Explanation:
    """For optimizers that cannot be run again."""
    a, b, names = witness.a, witness.b, (witness.models.name("a"), witness.models.name("b"))
    parts = [_words(each, names) for each in witness.settings]
    if algorithm(a) != algorithm(b):
        parts.insert(0, sentence(f"{names[0]} uses {_written(a)} where {names[1]} uses {_written(b)}."))
    if witness.worst and (side := witness.off_formula):
        message = (
            f"{witness.models.name(side)}'s step of {witness.worst[0]} is not what its optimizer's formula gives for "
            "the recorded gradients, and the other side's is. The optimizer may have lost or loaded its state."
        )
        fix = "Make the optimizer once, before the loop, and start both from the same state."
        return on_one_side(side, (a if side == "a" else b).optimizer, sentence(message), fix=fix)
    if not differs:
        lead = "The optimizers' steps were not judged: they do not show what differs."
        return Explanation(" ".join([lead, *parts]), cause="unexplained")
    fix = "Give both optimizers the same settings, parameters, clipping and schedule."
    if idle := _idle_schedule(witness):
        parts.append(
            sentence(f"{witness.models.name(idle)}'s rate has never moved, as when a scheduler is not stepped.")
        )
        fix = "Call scheduler.step() after each step of the optimizer, on the same schedule in both loops."
    if witness.worst is None:
        return Explanation(" ".join(parts), a.optimizer, b.optimizer, fix=fix)
    message = " ".join(["The optimizers take other steps from the same gradients.", *parts])
    evidence = f"The steps of {witness.worst[0]} differ by {witness.worst[1]:.2g} of their size."
    return Explanation(message, a.optimizer, b.optimizer, fix=fix, evidence=evidence)


def _idle_schedule(witness: StoredStepsDiffer) -> SideName | None:
    """The side whose learning rate stays the same over the recorded steps, while the other's moves."""
    rates: dict[SideName, set[Any]] = {side: set() for side in SIDES}
    for side in SIDES:
        update = witness.models.sides[side].capture.update
        while update:
            rates[side].add(update.settings.get("learning_rate"))
            update = update.previous
    return next((side for side in SIDES if len(rates[side]) == 1 < len(rates[opposite(side)])), None)


def _written(trajectory: Trajectory) -> str:
    decoupled = trajectory.steps[0].settings.get("decoupled")
    return short_name(trajectory.optimizer.op) + (f" with {decoupled.name}=True" if decoupled else "")


def _rule(models: ModelPair, a: Trajectory, b: Trajectory, differing: Sequence[SettingDifference]) -> Rule | None:
    """The known difference that is all that differs, if there is one."""
    paddle = side_of(models, "paddle")
    if paddle is None or not all(each.a and each.b for each in differing):
        return None
    own, other = ([x for each in differing if (x := each[side])] for side in (paddle, opposite(paddle)))
    base = (a if paddle == "a" else b).steps[0].settings["learning_rate"].value
    if all(each.meaning == "learning_rate" and each.parameters for each in differing) and all(
        math.isclose(x.value, base * y.value, rel_tol=1e-6) for x, y in zip(own, other, strict=True)
    ):
        return next(iter(rules_for(models, "update", "group")), None)
    stated = [(each.name, each.value) for each in own]
    return next(
        (rule for rule in rules_for(models, "setting", algorithm(a)) if [(rule.argument, rule.value)] == stated), None
    )


def _moved_epsilon(
    models: ModelPair, updates: Updates, b: Trajectory, changes: Mapping[str, Any], followed: Trajectory
) -> SettingDifference | None:
    """The epsilon that stands for B's on the other side of the square root, if it brings the steps closer."""
    own, other = (each.steps[0].settings.get("epsilon") for each in (updates.plain, b))
    if not (own and other and rules_for(models, "update", "rmsprop")):
        return None
    value = other.value ** (2 if side_of(models, "paddle") == "a" else 0.5)
    after = updates.residual(updates.follow({**changes, "epsilon": value}))
    moved = SettingDifference("epsilon", 0, own, Setting("", value))
    return moved if after * tolerances.HELPS < updates.residual(followed) else None


def _only_by_epsilon(witness: StepsDiffer) -> bool:
    """Whether the steps agree once neither side has an epsilon to speak of."""
    updates = witness.updates
    a, b = (updates.sides[side].follow(updates.inputs[side], {"epsilon": 1e-30}) for side in SIDES)
    for start, own, other in zip(updates.weights, a.steps, b.steps, strict=False):
        theirs = as_in_a(witness.models, other.weights)
        for name in updates.names:
            allowed = storing_error(start[name], formats.unit_of([start[name]]))
            if update_gap(own.weights[name] - start[name], theirs[name] - start[name], allowed) > tolerances.VISIBLE:
                return False
    return True


def _no_decay(witness: StepsDiffer) -> str | None:
    """The fix for a decay that is stated, and that Paddle's filter keeps from every weight."""
    side = side_of(witness.models, "paddle")
    if side is None or all(each.meaning != "weight_decay" for each in witness.settings):
        return None
    first = (witness.a if side == "a" else witness.b).steps[0]
    decay = first.settings["weight_decay"]
    if not decay.value or any(decay.by_parameter.get(name, decay.value) for name in first.weights):
        return None
    return (
        "Paddle's weight decay reaches no weight. apply_decay_param_fun is given each parameter's `name`, such as "
        "linear_0.w_0, and not its key in named_parameters()."
    )


def _edits(differing: Sequence[SettingDifference], trajectory: Trajectory) -> tuple[Edit, ...]:
    """For the settings that hold for all weights."""
    own = [
        (each.a, each.corrected) for each in differing if each.a and each.corrected is not None and not each.parameters
    ]
    old, new = {x.name: x.value for x, _ in own}, {x.name: corrected for x, corrected in own}
    return (SetArguments(trajectory.optimizer, old, new),) if own else ()


def _advice(differing: Sequence[SettingDifference], side: str, trajectory: Trajectory) -> str:
    arguments: dict[tuple[str, ...], list[str]] = {}
    for each in differing:
        if each.a and each.corrected is not None:
            value = each.corrected / each.base if each.base else each.corrected
            arguments.setdefault(each.parameters, []).append(f"{each.a.name}={_shown(value)}")
    name = f"{side}'s {short_name(trajectory.optimizer.op)}"
    return " ".join(
        f"Pass {', '.join(given)} to {f'a group of {listed(names, 4)} in ' if names else ''}{name}."
        for names, given in arguments.items()
    )


def _words(difference: SettingDifference, names: tuple[str, str]) -> str:
    own, other = (
        "none" if each is None else each.name if each.value is None else f"{each.name}={_shown(each.value)}"
        for each in (difference.a, difference.b)
    )
    when = f" from step {difference.step + 1} of the schedule" if difference.step else ""
    which = f" for {listed(difference.parameters, 4)}" if difference.parameters else ""
    what = _WORDS.get(difference.meaning, difference.meaning)
    verb = "comes to" if which else "has"
    words = f"The {what} differs{which}{when}: {names[0]} {verb} {own} where {names[1]} has {other}."
    if difference.norms:
        return f"{words} They cut a huge gradient to the norms {difference.norms[0]:.4g} and {difference.norms[1]:.4g}."
    return f"{words} A schedule changes it." if difference.scheduled and not difference.step else words


def _shown(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
