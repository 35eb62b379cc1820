"""Name the cause of gradients that differ: a frozen parameter, a kink, a kernel, a cut or a custom backward."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import alike
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.result import Result
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.gradient_audit import (
    GradientAudit,
    audit_gradient,
    bending_arguments,
    gradient_carriers,
    is_custom,
)
from onnxdiff.evaluation.random_inputs import seeded
from onnxdiff.judge.definitions import call_names
from onnxdiff.judge.known.rules import applied, rules_for
from onnxdiff.judge.training.agreement import Disagreement, disagreements
from onnxdiff.judge.training.groups import GradientContext, Group, Target, reached_parameter
from onnxdiff.judge.training.words import CUTTERS, WRITE_OUT, cut_words, narrow_gradient_words, wrong_gradient_words
from onnxdiff.match.weights import WeightPair
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.sampling import typical_size


class Causes:
    def __init__(self, context: GradientContext, *, apart: bool) -> None:
        self._apart = apart
        self._models = context.models
        self._paired = {side: {getattr(p, side).piece.parameter for p in context.models.weights} for side in SIDES}
        self._cut_off: dict[SideName, set[int]] = {side: set() for side in SIDES}
        self._places: dict[tuple[SideName, int, str], dict[SideName, Place | None]] = {}

    def lone_parameters(self, group: Group) -> list[tuple[SideName, Call, str]]:
        """The trained parameters that have no partner. A zero bias on one side shows in no output."""
        return [
            (side, call, name)
            for side in SIDES
            for call in group.calls(side)
            for name in call.inputs
            if self._models.sides[side].capture.values[name].kind == "parameter"
            and name in group.arrived[side]
            and name not in self._paired[side]
        ]

    def tied_weights(self, settled: Container[int]) -> Iterator[Finding]:
        """Layers that share a weight on one side only have equal gradients each, and still train differently."""
        regions = {call.index: region.index for region in self._models.regions for call in region.a.calls}
        for side in SIDES:
            partners: dict[str, dict[str, WeightPair]] = defaultdict(dict)
            for pair in self._models.weights:
                own, other = getattr(pair, side).piece, getattr(pair, opposite(side)).piece
                size = self._models.sides[side].capture.values[own.parameter].size
                if own.size == size and self._is_trained(side, own.parameter):
                    partners[own.parameter].setdefault(other.parameter, pair)
            for name, found in partners.items():
                last = list(found.values())[-1]
                if len(found) > 1 and (region := regions.get(last.a.call.index)) not in settled:
                    message = (
                        f"{self._models.name(side)} shares {name} between layers, and so sums their gradients. "
                        f"{self._models.name(opposite(side))} trains {' and '.join(found)} apart."
                    )
                    fix = "Tie these weights on both sides, or on neither."
                    places = last.a.call.place, last.b.call.place
                    yield Finding("definition", sentence(message), *places, "backward", fix=fix, region=region)

    def explain(self, group: Group, targets: Sequence[Target]) -> Result:
        if not (found := disagreements(group, targets)):
            return Result(findings=tuple(self._lone(group, *lone) for lone in self.lone_parameters(group)[:1]))
        finding = self._frozen(group, found)
        if not finding and self._only_at_kinks(group, found):
            note = self._subgradient(group, found)
            if self._apart and (name := reached_parameter(group, [each.target for each in found])):
                message = f"{note.message} This input has such values, and they change the gradient of {name}."
                fix = "Write the call in a form whose subgradient both frameworks agree on, or keep the values apart."
                return Result(findings=(replace(note, message=message, fix=note.fix or fix),))
            return Result(notes=(note,))
        finding = finding or self._kernel(group, found)
        if not finding and (cutting := self._cut(group)):
            side, call = cutting
            # A block under no_grad is one mistake, however many calls it holds.
            goes_on = label(call.place.op) not in CUTTERS and not self._cut_off[side].isdisjoint(group.sources)
            self._cut_off[side].update(group.indices)
            finding = self._finding(group, side, call, *cut_words(group, side, call))
            return Result(findings=() if goes_on else (_with_evidence(finding, found),))
        return Result(findings=(finding or self._custom(group, found) or self._other(group, found),))

    def _is_trained(self, side: SideName, name: str) -> bool:
        return self._models.sides[side].capture.values[name].requires_grad

    def _finding(self, group: Group, side: SideName, call: Call | None, message: str, fix: str | None) -> Finding:
        others = group.calls(opposite(side))
        computing = [each for each in others if self._models.graphs[opposite(side)].computes(each)]
        alike_calls = [each for each in others if call and alike(call, each)]
        other = next(reversed(alike_calls or computing or others), None)
        places = {side: call.place if call else None, opposite(side): other.place if other else None}
        if call:
            # A call that changes no value, as a detach, lies in the region of each of its readers. It is one fault.
            places = self._places.setdefault((side, call.index, message), places)
        message = sentence(message)
        return Finding(
            "definition",
            message,
            places["a"],
            places["b"],
            "backward",
            fix=fix,
            kind=message,
            region=max(group.indices),
        )

    def _lone(self, group: Group, side: SideName, call: Call, name: str) -> Finding:
        message = f"Only {self._models.name(side)} has a parameter to train here: {name}."
        finding = self._finding(group, side, call, message, "Give both layers the same parameters, or freeze this one.")
        return replace(finding, kind=f"lone {side} {name.rpartition('.')[2]}")

    def _frozen(self, group: Group, found: Sequence[Disagreement]) -> Finding | None:
        for side in SIDES:
            uses = [getattr(each.target.pair, side) for each in found if each.target.pair]
            if frozen := [use for use in uses if not self._is_trained(side, use.piece.parameter)]:
                names = ", ".join(dict.fromkeys(use.piece.parameter for use in frozen))
                message = (
                    f"{self._models.name(side)} keeps {names} frozen, and {self._models.name(opposite(side))} does not."
                )
                fix = "Train the same parameters on both sides: check stop_gradient, trainable and requires_grad."
                return replace(self._finding(group, side, frozen[0].call, message, fix), kind=f"frozen {side}")
        return None

    def _only_at_kinks(self, group: Group, found: Sequence[Disagreement]) -> bool:
        for each in found:
            a, b = (group.view(each.target, side, group.arrived[side]) for side in SIDES)
            if each.imprecise or not np.array_equal(np.isfinite(a), np.isfinite(b)):
                return False

        def nudged(source: int, array: np.ndarray) -> np.ndarray:
            size = np.where(np.isfinite(array), np.abs(array.astype(np.float64)), 0.0) + (typical_size(array) or 1.0)
            step = max(tolerances.NUDGE, 8 * formats.unit_of([array]))
            return (array + step * size * seeded(source + 1, array.shape)).astype(array.dtype)

        try:
            moved = group.moved(nudged)
            return bool(moved.substitutes) and not disagreements(moved, [each.target for each in found])
        except NotEvaluable:
            return False

    def _subgradient(self, group: Group, found: Sequence[Disagreement]) -> Finding:
        call = self._last(group, "a")
        message = (
            f"The gradients of {short_name(call.place.op) if call else 'these calls'} differ only at a tie or a kink, "
            "where there is no derivative and each framework picks its own subgradient. Just beside it they agree."
        )
        note = _with_evidence(self._finding(group, "a", call, message, None), found)
        calls = [each for side in SIDES for each in group.calls(side) if self._models.graphs[side].computes(each)]
        names = {label(each.place.op) for each in calls}
        known = rules_for(self._models, "kink", names.pop()) if len(names) == 1 and len(calls) == len(SIDES) else []
        return applied(known[0], self._models, note) if known else note

    @cached_property
    def _carriers(self) -> dict[SideName, set[str]]:
        return {side: gradient_carriers(self._models.sides[side].capture) for side in SIDES}

    def _audit(self, side: SideName, call: Call) -> GradientAudit:
        return audit_gradient(self._models.sides[side], call, self._carriers[side])

    def _kernel(self, group: Group, found: Sequence[Disagreement]) -> Finding | None:
        for side in SIDES:
            for call in group.calls(side):
                if not is_custom(call) and (audit := self._audit(side, call)).result == "kernel":
                    message, fix = wrong_gradient_words(self._models.name(side), call, audit)
                    message = f"Both sides compute the same here, but {message}"
                    finding = _with_evidence(self._finding(group, side, call, message, fix), found)
                    return replace(finding, cause="kernel", side=side, evidence=f"{finding.evidence} {audit.detail}")
        # Only where the gradients agree in float64, or reduced precision would hide a fault beside it.
        imprecise = {each.imprecise for each in found}
        for side in (side for side in SIDES if side in imprecise and None not in imprecise):
            for call in group.calls(side):
                if (audit := self._audit(side, call)).precision:
                    words = narrow_gradient_words(self._models.name(side), self._models.sides[side], call, audit)
                    finding = _with_evidence(self._finding(group, side, call, *words), found)
                    return replace(finding, cause="precision", side=side, evidence=f"{finding.evidence} {audit.detail}")
        for each in found:
            if each.imprecise and (last := self._last(group, each.imprecise)) and not is_custom(last):
                name = short_name(last.place.op)
                message = (
                    f"Both sides' gradients agree in float64, but {self._models.name(each.imprecise)}'s {name} "
                    "loses more of it on this data than rounding allows."
                )
                finding = self._finding(group, each.imprecise, last, message, WRITE_OUT.format(name))
                return replace(_with_evidence(finding, [each]), cause="kernel", side=each.imprecise)
        return None

    def _cut(self, group: Group) -> tuple[SideName, Call] | None:
        cuts = {
            side: [
                call
                for call in group.calls(side)
                if call.index in group.gradients[side].cuts and not label(call.place.op).endswith("like")
            ]
            for side in SIDES
        }
        side = max(SIDES, key=lambda each: (len(cuts[each]), -len(group.arrived[each])))
        return (side, cuts[side][-1]) if cuts[side] else None

    def _custom(self, group: Group, found: Sequence[Disagreement]) -> Finding | None:
        customs = [(side, call) for side in SIDES for call in group.calls(side) if is_custom(call)]
        wrong = [(side, call) for side, call in customs if self._audit(side, call).result == "custom"]
        if not customs:
            return None
        side, call = (wrong or customs)[0]
        message = (
            f"The custom backward of {self._models.name(side)}'s {call.place.op.removesuffix('.apply')} gives another "
            f"gradient than {self._models.name(opposite(side))}."
            + " It is not the derivative of its forward."
            * bool(wrong)
        )
        return _with_evidence(self._finding(group, side, call, message, "Correct its backward()."), found)

    def _other(self, group: Group, found: Sequence[Disagreement]) -> Finding:
        a, b = (f"{self._models.name(side)}'s {call_names(group.calls(side)) or 'value'}" for side in SIDES)
        message = f"{a} and {b} give the same result and other gradients."
        fix = "Check what each does where its input is zero or infinite."
        bending = [", ".join(text for call in group.calls(side) for text in bending_arguments(call)) for side in SIDES]
        if bending[0] != bending[1]:
            message += f" The first has {bending[0] or 'its defaults'}, and the second {bending[1] or 'its defaults'}."
            fix = "Give both calls the same arguments."
        return _with_evidence(self._finding(group, "a", self._last(group, "a"), message, fix), found)

    def _last(self, group: Group, side: SideName) -> Call | None:
        calls = group.calls(side)
        return next(reversed([call for call in calls if self._models.graphs[side].computes(call)] or calls), None)


def _with_evidence(finding: Finding, found: Sequence[Disagreement]) -> Finding:
    worst = max(found, key=lambda each: each.deviation.relative)
    what = worst.target.pair.a.piece.parameter if worst.target.pair else "the input"
    return replace(finding, evidence=f"In the gradient of {what}: {worst.deviation.describe()}")
