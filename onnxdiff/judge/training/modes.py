"""Say plainly when one side runs in train mode and the other in eval mode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnxdiff.core.capture import Call
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import SIDES, Finding, opposite
from onnxdiff.core.text import sentence
from onnxdiff.judge.model_pair import ModelPair


def with_mode_named(models: ModelPair, finding: Finding) -> Finding:
    if finding.cause != "definition" or finding.region is None:
        return finding
    region = models.regions[finding.region]
    norms = {
        side: [call for call in region.subgraph(side).calls if _normalises_by_batch(call) is not None] for side in SIDES
    }
    if any(len(calls) != 1 for calls in norms.values()):
        return finding
    training = [side for side in SIDES if _normalises_by_batch(norms[side][0])]
    if len(training) != 1:
        return finding
    message = sentence(
        f"{models.name(training[0])} runs this layer in train mode, on the batch's own statistics, and "
        f"{models.name(opposite(training[0]))} in eval mode, on the running statistics."
    )
    fix = "Give it the same mode on both sides: check training=, use_global_stats, and any override of train()."
    places = {side: calls[0].place for side, calls in norms.items()}
    return replace(finding, message=message, a=places["a"], b=places["b"], fix=fix, verified=False, kind=message)


def _normalises_by_batch(call: Call) -> bool | None:
    """None for a call that is no batch normalisation."""
    for node in call.fragment.model.graph.node if call.fragment else ():
        if node.op_type == "BatchNormalization":
            return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
    return None


def mode_notes(*models: Any, mode: Mode) -> Iterator[Finding]:
    """Live models that differ in mode give other results in the user's own hands, whatever the comparison finds."""
    found = [getattr(model, "training", None) for model in models]
    if set(found) == {True, False}:
        first, second, used = ("train" if each else "eval" for each in (*found, mode.train))
        message = f"Model a is in {first} mode and model b in {second} mode. Both were compared in {used} mode."
        yield Finding("definition", message, fix="Call eval() on both, or train() on both, before you run them.")
