"""Gather the notes on a comparison's forward pass."""

from math import isfinite

from onnxdiff.core.claims import Unknown
from onnxdiff.core.grouping import once_for_each_place
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.core.result import Result
from onnxdiff.diagnose.notes.exports import export_notes
from onnxdiff.diagnose.notes.idle import idle_notes
from onnxdiff.diagnose.notes.magnitudes import magnitude_notes
from onnxdiff.diagnose.notes.nonfinite import nonfinite_notes
from onnxdiff.diagnose.notes.rounding import amplifier_note, output_notes
from onnxdiff.verify.drift import amplifiers
from onnxdiff.verify.forward import Forward, OneSidedNonfinite
from onnxdiff.verify.kernels import off_calls


def forward_notes(forward: Forward, result: Result) -> tuple[Finding, ...]:
    models, known, drifts = forward.models, forward.known, forward.drifts
    statuses = [claim.status for claim in result.claims if claim.phase == "forward"]
    found = {status.witness.side for status in statuses if isinstance(status.witness, OneSidedNonfinite)}
    if models.sides["a"].capture.failure:
        found.add("a")  # It has no outputs for a NaN to reach.
    notes = [
        x for side in SIDES if side not in found for x in nonfinite_notes(models.graphs[side], side, models.name(side))
    ]
    for region in amplifiers(models, drifts, forward.sound):
        # The fill values of two masks are infinitely far apart, which magnifies nothing.
        if region.index not in known.unjudged and isfinite(drifts[region.index] or 0):
            notes.append(amplifier_note(models, region, drifts))
    if not models.sides["a"].capture.failure and not any(isinstance(x.status, Unknown) for x in forward.result.claims):
        notes += output_notes(models, forward.sound)
    notes += magnitude_notes(models.graphs["b"], "b")
    blamed = {(side, call.index) for index in known.faults for side, call in off_calls(models, models.regions[index])}
    return once_for_each_place([*notes, *export_notes(models, blamed), *idle_notes(models)])
