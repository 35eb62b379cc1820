"""Reword and thin out the findings of models whose forward pass takes gradients."""

from collections.abc import Sequence
from dataclasses import replace

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.judge.model_pair import ModelPair


def takes_gradient(call: Call) -> bool:
    return label(call.place.op) == "grad"


def without_repeats(models: ModelPair, findings: Sequence[Finding]) -> tuple[list[Finding], dict[int, str]]:
    """A gradient call runs the calls before it again, and so repeats their faults. Gives also what is then unjudged."""
    faulty = {finding.region for finding in findings}
    everywhere = any(finding.cause == "weights" and finding.region is None for finding in findings)
    behind: set[int] = set()
    for region in models.regions:
        if everywhere or any(source in faulty or source in behind for source in region.sources):
            behind.add(region.index)
    kept, repeats = [], {}
    for finding in findings:
        if finding.region is None or not _differentiates(models.regions[finding.region]):
            kept.append(finding)
        elif finding.region in behind:
            repeats[finding.region] = "it takes a gradient through calls that differ"
        else:
            kept.append(_reworded(finding))
    return kept, repeats


def _differentiates(region: Region) -> bool:
    return any(takes_gradient(call) for side in SIDES for call in region.subgraph(side).calls)


def _reworded(finding: Finding) -> Finding:
    at_gradient = all(place and label(place.op) == "grad" for place in (finding.a, finding.b))
    if finding.phase != "forward" or finding.verified or not at_gradient:
        return finding
    return replace(
        finding,
        message="The gradients that the two sides take here differ, though the calls before agree in their results.",
        fix="Check which tensors are passed to it. --backward finds a detach or a wrong gradient on the way.",
        kind=None,
    )
