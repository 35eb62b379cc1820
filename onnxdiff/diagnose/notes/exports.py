"""Tell of the calls that failed their audit without making the two sides differ."""

from collections.abc import Iterator

from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, Finding, SideName, finding_at
from onnxdiff.diagnose.audits import audit_words
from onnxdiff.verify.model_pair import ModelPair


def export_notes(models: ModelPair, faulty: set[tuple[SideName, int]]) -> Iterator[Finding]:
    for side in SIDES:
        computing = [call for call in models.graphs[side].calls if models.graphs[side].computes(call)]
        if len(computing) > 1 and not any(call.fragment for call in computing):
            message = (
                f"None of {models.name(side)}'s calls has an ONNX form (the first: {computing[0].opaque_reason}), so "
                "they have no third opinion, and a wrong kernel cannot be told from another definition."
            )
            yield Finding("exporter", message, side=side, fix="Check that its exporter is installed and works.")
        audits = models.sides[side].assuming("opaque").audits
        for call in models.graphs[side].calls:
            audit = audits[call.index]
            name = short_name(call.place.op)
            if audit.result in ("clean", "opaque") or (side, call.index) in faulty:
                continue
            message = audit_words(models.name(side), models.sides[side], call)[0]
            if audit.result == "exporter":
                how = "it was replayed natively" if models.sides[side].replay else "only a live model can judge it"
                message = f"{message[:-1]}, so {how}."
            elif audit.result != "runtime":
                message = f"{name} is off its ONNX form on this data, but the other side computes the same."
            kind = f"{side} {call.place.op}"
            yield finding_at(side, call.place, audit.result, message, evidence=audit.detail or None, kind=kind)
