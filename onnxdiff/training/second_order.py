"""Models whose forward pass takes gradients, as physics-informed networks do."""

from collections.abc import Sequence
from dataclasses import replace

from onnxdiff.capture.records import Call
from onnxdiff.judge.bench import SIDES, Bench
from onnxdiff.match.regions import Region
from onnxdiff.report.model import Finding
from onnxdiff.vocabulary.operations import label


def takes_gradient(call: Call) -> bool:
    return label(call.place.op) == "grad"


def without_echoes(bench: Bench, findings: Sequence[Finding]) -> tuple[list[Finding], dict[int, str]]:
    """A gradient call runs the calls before it again, and so repeats their faults. Gives also what is then unjudged."""
    faulty = {finding.region for finding in findings}
    everywhere = any(finding.cause == "weights" and finding.region is None for finding in findings)
    behind: set[int] = set()
    for region in bench.regions:
        if everywhere or any(source in faulty or source in behind for source in region.sources):
            behind.add(region.index)
    kept, echoes = [], {}
    for finding in findings:
        if finding.region is None or not _differentiates(bench.regions[finding.region]):
            kept.append(finding)
        elif finding.region in behind:
            echoes[finding.region] = "it takes a gradient through calls that differ"
        else:
            kept.append(_reworded(finding))
    return kept, echoes


def _differentiates(region: Region) -> bool:
    return any(takes_gradient(call) for side in SIDES for call in region.cone(side).calls)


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
