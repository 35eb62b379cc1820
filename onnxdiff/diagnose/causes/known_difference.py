"""Recognise a region that differs as a row of the table: a replay must show that the row accounts for all of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdiff.core.arguments import meanings
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.report import SideName, opposite
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.known.formulas import FORMULAS, TorchCall
from onnxdiff.diagnose.known.rules import applied, rules_for, side_of
from onnxdiff.diagnose.known.table import Rule
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.errors import NotEvaluable
from onnxdiff.verify.changes import Formula
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.replacements import Fix


def recognise(context: RegionContext) -> Explanation | None:
    models, aligned = context.models, context.aligned
    # A rule is what `--allow` waives, so it names only a difference that has no other cause.
    if context.witness.weights_too or (paddle := side_of(models, "paddle")) is None:
        return None
    search, fix, plain = context.search, context.fix, context.plain
    keep_fix = plain.verified and fix is not None and fix.side == "a"
    for call in aligned.calls(paddle) if fix else ():
        for rule in rules_for(models, "argument", label(call.place.op)):
            if fix and _has_value(call, rule) and _changes(fix, rule):
                return applied(rule, models, plain, keep_fix=keep_fix)
    torch = opposite(paddle)
    for call in aligned.calls(torch):
        for rule in rules_for(models, "formula", label(call.place.op)):
            own = next((each for each in aligned.calls(paddle) if label(each.place.op) in rule.calls), None)
            if own and search.works(Fix(torch, call, {}, _as_paddle(models, torch, call, rule))):
                places = {paddle: own.place, torch: call.place}
                message = f"{short_name(own.place.op)} has another definition in each framework."
                finding = replace(plain, message=message, a=places["a"], b=places["b"])
                return applied(rule, models, finding, keep_fix=keep_fix)
    return None


def _has_value(call: Call, rule: Rule) -> bool:
    return rule.argument in call.arguments and call.arguments[rule.argument] == rule.value


def _changes(fix: Fix, rule: Rule) -> bool:
    """Whether the fix is about the row's argument, in either framework's spelling, and for its default in torch."""
    if label(fix.call.place.op) not in rule.calls:
        return False
    stated = meanings(fix.call)
    changed = {meaning for meaning, each in stated.items() if each.spelling and each.spelling.name in fix.arguments}
    paddle = replace(fix.call, place=replace(fix.call.place, op="paddle."), arguments={rule.argument: rule.value})
    return changed == meanings(paddle).keys()


def _as_paddle(models: ModelPair, torch: SideName, call: Call, rule: Rule) -> Formula:
    def native(operands: Sequence[np.ndarray], **overrides: Any) -> np.ndarray:
        return models.sides[torch].native(call, [np.ascontiguousarray(x) for x in operands], overrides)[0]

    @np.errstate(all="ignore")
    def formula(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        named = {**call.arguments, **dict(zip(call.roles, operands, strict=True))}
        try:
            results = FORMULAS[rule.name](TorchCall(operands, named, native))
        except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
            raise NotEvaluable(f"{rule.name} is not about such operands") from error
        results = results if isinstance(results, list) else [results]
        dtype = models.sides[torch].capture.values[call.outputs[0]].dtype
        # Paddle may give fewer parts than torch does.
        return [np.asarray(results[min(i, len(results) - 1)], dtype) for i in range(len(call.outputs))]

    return formula
