"""A forward pass takes a gradient, as a physics-informed network does, and that gradient differs."""

from dataclasses import replace

from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.gradients.groups import takes_gradient


def recognise(context: RegionContext) -> Explanation | None:
    if not all(call and takes_gradient(call) for call in context.aligned.suspects()) or context.plain.verified:
        return None
    return replace(
        context.plain,
        message="The gradients that the two sides take here differ, though the calls before agree in their results.",
        fix="Check which tensors are passed to it. --backward finds a detach or a wrong gradient on the way.",
        kind=None,
    )
