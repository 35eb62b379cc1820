"""Look up the rows of the table that could apply, and put a row into a finding."""

from dataclasses import replace

from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.known.table import Rule, Sign, rules
from onnxdiff.verify.model_pair import ModelPair


def side_of(models: ModelPair, framework: str) -> SideName | None:
    """None unless exactly one side runs in it."""
    sides = [side for side in SIDES if models.sides[side].framework.name == framework]
    return sides[0] if len(sides) == 1 else None


def rules_for(models: ModelPair, sign: Sign, operation: str) -> list[Rule]:
    """The rows are about Paddle against torch, so other pairs have none."""
    if not (side_of(models, "paddle") and side_of(models, "torch")):
        return []
    return [rule for rule in rules().values() if rule.sign == sign and operation in rule.calls]


def applied(rule: Rule, models: ModelPair, finding: Explanation, *, keep_fix: bool = False) -> Explanation:
    """The row's words, and its fix for the port unless the finding has a better one."""
    port = models.sides["a"].framework.name
    finding = replace(finding, message=f"{finding.message} {rule.why}".lstrip(), rule=rule.name, kind=rule.name)
    if keep_fix:
        return replace(finding, kind=f"{rule.name} {finding.fix}")
    if port in rule.fixes:
        fix = f"Follow this example in {models.name('a')}: `{rule.pair[port]}` becomes `{rule.fixes[port]}`."
    else:
        fix = f"No setting of {models.name('a')}'s fixes it. To accept it, pass --allow {rule.name}."
    return replace(finding, fix=fix, verified=False)
