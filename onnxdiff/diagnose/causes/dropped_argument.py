"""An argument or a known difference that the export drops looks like a kernel's fault, if it seldom shows."""

from dataclasses import replace

from onnxdiff.core.operations import label
from onnxdiff.diagnose.causes import known_difference
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.diagnose.known.rules import rules_for
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.witnesses import KernelOff, ResultsDiffer


def recognise(context: Context[KernelOff]) -> Explanation | None:
    models, region, experiment = context.witness.models, context.witness.region, context.witness.experiment
    aligned = align_calls(models, region)
    if not (aligned.differing or any(rules_for(models, "formula", label(x.place.op)) for x in aligned.calls_a)):
        return None
    divergence = experiment.by("native").compare(region).divergence
    native = RegionContext(ResultsDiffer(experiment, region, divergence), context.shared)
    found = known_difference.recognise(native)
    if found is None and aligned.differing and native.fix:
        found = for_export(models, aligned, native.fix, native.plain)
    return found and replace(found, evidence=divergence.evidence)
