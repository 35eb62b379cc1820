"""The ranks of a job do not divide the samples among them."""

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.gradients.given import SameSamples


def recognise(context: Context[SameSamples]) -> Explanation | None:
    witness = context.witness
    message = f"All {witness.ranks} ranks train on the same samples, as they do without a DistributedSampler."
    fix = "Give the loader a DistributedSampler in torch, or a DistributedBatchSampler in Paddle."
    return on_one_side(witness.side, witness.place, message, fix=fix)
